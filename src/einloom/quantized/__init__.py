"""Quantised tensors, and fake quantisation for training."""
