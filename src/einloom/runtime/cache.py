"""Machine code, kept in this process and on disk. A damaged or unwritable entry only costs a compile."""

from __future__ import annotations

import hashlib
import os
import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from einloom.codegen.lock import compiling
from einloom.codegen.machine import host_target, llvm, object_code
from einloom.codegen.printer import print_module
from einloom.compiler.kernel import Kernel, Routine
from einloom.compiler.lower.nest import lower
from einloom.ir.loops import Builder

MAX_BYTES = 256 << 20  # past it, the oldest entries go until a quarter of it is free
MAX_IN_USE = 25_000  # each kernel takes two of the 65,530 mappings that Linux allows, and past those LLVM aborts


@dataclass
class MachineCode:
    """A kernel in memory. It stays there for as long as something refers to this."""

    address: int


_in_use: weakref.WeakValueDictionary[Kernel, MachineCode] = weakref.WeakValueDictionary()
_latest: deque[MachineCode] = deque(maxlen=2048)
_unused: list[Any] = []
_names = count()  # LLVM remembers the name of a library whose linking was interrupted
_counts = {"compiled": 0, "loaded": 0}


class CacheInfo(NamedTuple):
    compiled: int
    loaded: int


def cache_info() -> CacheInfo:
    """How many kernels this process has built with LLVM, and how many it has read from disk."""
    return CacheInfo(**_counts)


def cache_folder() -> Path:
    return Path(os.environ.get("EINLOOM_CACHE_DIR") or platformdirs.user_cache_dir("einloom"))


def _compiler_source() -> str:
    layers = [Path(__file__).parent.parent / layer for layer in ("ir", "compiler", "codegen", "runtime")]
    sources = [path.read_bytes() for layer in layers for path in sorted(layer.rglob("*.py"))]
    return hashlib.sha256(b"".join(sources)).hexdigest()


_SOURCE = _compiler_source()  # read now: by the first compile, an upgrade may have replaced the files


@cache
def _fingerprint() -> str:
    """Identifies everything besides a kernel's description that its code depends on."""
    return f"{_SOURCE} {llvm().llvm_version_info} {host_target()}"


@cache
def _jit() -> Any:
    return llvm().create_lljit_compiler()


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def _read(path: Path) -> bytes | None:
    with suppress(OSError), path.open("rb") as file:
        status, entry = os.fstat(file.fileno()), file.read()
        private = status.st_uid == os.getuid() and not status.st_mode & 0o022  # it is about to be executed
        if private and entry[:32] == _checksum(path, entry[32:]):
            return entry[32:]
    return None


def _write(path: Path, code: bytes) -> None:
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".kernel") as file:
            file.write(_checksum(path, code) + code)
            file.flush()
            os.replace(file.name, path)
    # Listing the folder is slow, so it happens about once for each 64th of the limit that is written, by any process.
    if int(path.stem, 16) % MAX_BYTES < 64 * len(code):
        _trim(path.parent)


def _trim(folder: Path) -> None:
    entries = []
    for path in folder.glob("*.kernel"):
        with suppress(OSError):
            entries.append(((status := path.stat()).st_mtime, status.st_size, path))
    total = sum(size for _, size, _ in entries)
    allowed = MAX_BYTES * 3 // 4 if total > MAX_BYTES else total
    for _, size, path in sorted(entries):
        if total <= allowed:
            break
        with suppress(OSError):
            path.unlink()
        total -= size


def cached_code(key: str, make: Callable[[], bytes]) -> tuple[bytes, bool]:
    """The code that `make` gives, and whether it came from disk."""
    with compiling:
        path = cache_folder() / f"{hashlib.sha256((_fingerprint() + key).encode()).hexdigest()}.kernel"
        if (code := _read(path)) is not None:
            return code, True
        _write(path, code := make())
        return code, False


def _library(key: str, build: Callable[[], Sequence[Builder]], symbols: Sequence[str]) -> tuple[Any, bool]:
    code, loaded = cached_code(key, lambda: object_code(print_module(build(), host_target()), host_target()))
    linker = llvm().JITLibraryBuilder().add_object_img(code).add_current_process()
    for symbol in symbols:
        linker.export_symbol(symbol)
    return linker.link(_jit(), f"library{next(_names)}"), loaded


def link(key: str, build: Callable[[], Sequence[Builder]], symbols: Sequence[str]) -> list[int]:
    """The addresses of `symbols` in the functions that `build` writes."""
    with compiling:
        library, _ = _library(key, build, symbols)
        library.detach()  # never unloaded: a worker may still be inside it when the interpreter exits
        return [library[symbol] for symbol in symbols]


def machine_code(kernel: Kernel) -> MachineCode:
    with compiling:
        if (code := _in_use.get(kernel)) is None:
            while _unused:
                _unused.pop().close()
            if len(_in_use) >= MAX_IN_USE:
                raise MemoryError(
                    f"{MAX_IN_USE} kernels are in use, which is the limit. Pass values that change as tensors, and "
                    "drop compiled functions that are no longer needed"
                )
            # A routine is written outside the compiler, so only its code tells whether it has changed.
            key = print_module([lower(kernel)], kernel.target) if isinstance(kernel, Routine) else kernel.serialised()
            library, loaded = _library(key, lambda: [lower(kernel)], ["kernel"])
            code = MachineCode(library["kernel"])
            weakref.finalize(code, _unused.append, library).atexit = False  # unloading needs the lock, so it waits
            _in_use[kernel] = code
            _latest.append(code)
            _counts["loaded" if loaded else "compiled"] += 1
        return code
