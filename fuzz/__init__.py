"""Random programs through the public interface, compared with PyTorch in float64."""
