"""The lock that every use of LLVM holds, from its import on.

llvmlite and Python's importer have locks of their own, and a child that is forked while another thread holds one would
hang. A fork waits for this one instead.
"""

import functools
import os
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

compiling = threading.RLock()
os.register_at_fork(before=compiling.acquire, after_in_parent=compiling.release, after_in_child=compiling.release)


def locked(function: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        with compiling:
            return function(*args, **kwargs)

    return call
