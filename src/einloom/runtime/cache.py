"""Machine code, kept in this process and on disk. A damaged or unwritable entry only costs a compile."""

from __future__ import annotations

import hashlib
import os
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from einloom.codegen.machine import host_target, llvm, object_code
from einloom.codegen.printer import print_module
from einloom.compiler.kernel import Kernel, Routine
from einloom.compiler.lower.nest import lower
from einloom.ir.loops import Builder

MAX_ENTRIES = 20_000  # about 200 MB; past it, the oldest quarter goes

# llvmlite has one global lock, and a child that is forked while another thread holds it would hang.
compiling = threading.RLock()
os.register_at_fork(before=compiling.acquire, after_in_parent=compiling.release, after_in_child=compiling.release)

_addresses: dict[Kernel, int] = {}
_libraries: list[Any] = []
_counts = {"compiled": 0, "loaded": 0}


class CacheInfo(NamedTuple):
    compiled: int
    loaded: int


def cache_info() -> CacheInfo:
    """How many kernels this process has built with LLVM, and how many it has read from disk."""
    return CacheInfo(**_counts)


def cache_folder() -> Path:
    return Path(os.environ.get("EINLOOM_CACHE_DIR") or platformdirs.user_cache_dir("einloom"))


@cache
def _fingerprint() -> bytes:
    """Identifies everything besides a kernel's description that its code depends on."""
    package = Path(__file__).parent.parent
    digest = hashlib.sha256(f"{llvm().llvm_version_info} {host_target()}".encode())
    for layer in ("ir", "compiler", "codegen", "runtime"):
        for path in sorted((package / layer).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.digest()


@cache
def _jit() -> Any:
    jit = llvm().create_lljit_compiler()
    _libraries.append(jit)
    return jit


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
    with suppress(OSError):
        if path.name.startswith("00") and len(entries := list(path.parent.glob("*.kernel"))) > MAX_ENTRIES:
            for entry in sorted(entries, key=os.path.getmtime)[: len(entries) - MAX_ENTRIES * 3 // 4]:
                entry.unlink()


def link(key: str, build: Callable[[], Sequence[Builder]], symbols: Sequence[str]) -> tuple[list[int], bool]:
    """The addresses of `symbols` in the functions that `build` writes, and whether they came from disk."""
    with compiling:
        path = cache_folder() / f"{hashlib.sha256(_fingerprint() + key.encode()).hexdigest()}.kernel"
        code = stored = _read(path)
        if code is None:
            code = object_code(print_module(build(), host_target()), host_target())
            _write(path, code)
        linker = llvm().JITLibraryBuilder().add_object_img(code).add_current_process()
        for symbol in symbols:
            linker.export_symbol(symbol)
        library = linker.link(_jit(), f"library{len(_libraries)}")
        library.detach()  # never unloaded: a worker may still be inside it when the interpreter exits
        _libraries.append(library)
        return [library[symbol] for symbol in symbols], stored is not None


def kernel_address(kernel: Kernel) -> int:
    with compiling:
        if kernel not in _addresses:
            # A routine is written outside the compiler, so only its code tells whether it has changed.
            key = print_module([lower(kernel)], kernel.target) if isinstance(kernel, Routine) else kernel.serialised()
            (_addresses[kernel],), loaded = link(key, lambda: [lower(kernel)], ["kernel"])
            _counts["loaded" if loaded else "compiled"] += 1
        return _addresses[kernel]
