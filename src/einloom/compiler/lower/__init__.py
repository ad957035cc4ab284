"""From the description of a kernel to the loop IR."""
