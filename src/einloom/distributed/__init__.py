"""Data-parallel training on MPI, with the names of `torch.distributed`. Start a job with `mpiexec`."""

from einloom.distributed.collectives import *
from einloom.distributed.group import *
from einloom.distributed.parallel import *
from einloom.distributed.sampler import *
