"""A GPU for machines that have none: a stand-in for the CUDA driver, which runs the PTX that it is given in NumPy.

It is stricter than hardware. An access outside an allocation or off its alignment, a barrier or a shuffle that some
threads miss, and a race in shared memory are all errors. Of the stores that race in main memory, the first one wins.
"""

from emulator.driver import Driver, emulated

__all__ = ["Driver", "emulated"]
