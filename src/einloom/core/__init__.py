"""`Tensor`, tracing, and the function transforms built on it."""
