"""The bridge to PyTorch: a `torch.compile` backend, and `to_torch`. Nothing else in einloom imports PyTorch."""
