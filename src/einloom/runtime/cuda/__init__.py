"""Memory and launches on NVIDIA GPUs, through the driver."""
