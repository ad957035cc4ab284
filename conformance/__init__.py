"""Runs PyTorch's own test samples against einloom. `make conformance` runs them all."""
