"""Memory, threads, the kernel cache and the native runner of plans."""
