"""`save` and `load`: nested tensors, numbers and strings in a safetensors file. docs/checkpoints.md has the format."""

from __future__ import annotations

import json
import math
import os
import shutil
import stat
import tempfile
import time
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors.numpy

from einloom.core import names, tree
from einloom.core.convert import is_array, operand
from einloom.core.tensor import Tensor, from_array, peek
from einloom.ir.dtype import DTYPES, bfloat16, bool_
from einloom.runtime.buffers import Array, allocator

__all__ = ["CheckpointError", "load", "save"]

VERSION = 1
MAX_DEPTH = 100
_VERSION, _STRUCTURE, _CHECKSUM = "einloom.version", "einloom.structure", "einloom.checksum"
_DTYPES = {{bool_: "BOOL", bfloat16: "BF16"}.get(each, f"{each.kind.upper()}{each.bits}"): each for each in DTYPES}
_SCRATCH = ".einloom-save-"
_ABANDONED = 3600  # seconds after which a scratch folder is taken to be that of a killed save


class CheckpointError(ValueError):
    """A file is damaged, or is not a checkpoint that this version can read."""


def _encoded(value: Any, path: tuple[Any, ...], arrays: dict[str, Array]) -> Any:
    """A value as JSON. Its tensors join `arrays`, under their dotted paths."""
    if len(path) > MAX_DEPTH:
        raise ValueError(f"cannot save containers that are nested over {MAX_DEPTH} deep, or that hold themselves")
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if isinstance(value, int | float | str | None):
        return value
    if isinstance(value, Mapping):
        pairs = [[_encoded(key, path, arrays), _encoded(child, (*path, key), arrays)] for key, child in value.items()]
        return {"dict": pairs}
    if isinstance(value, list | tuple):
        children = [_encoded(child, (*path, place), arrays) for place, child in enumerate(value)]
        return children if isinstance(value, list) else {"tuple": children}
    key = ".".join(map(str, path)).encode(errors="backslashreplace").decode() if path else "tensor"
    if not is_array(value):
        hint = "; save its `state_dict()`" * hasattr(value, "state_dict")
        raise TypeError(f"cannot save the {type(value).__name__}{f' at {key!r}' * bool(path)}{hint}")
    while key in arrays or key == "__metadata__":
        key += "~"
    tensor = operand(value).to("cpu")
    arrays[key] = np.asarray(peek(tensor), order="C")  # the library would write strided memory as it lies
    return {"tensor": key} | ({"names": tensor.names} if any(tensor.names) else {})


def _decoded(node: Any, tensors: Mapping[str, Tensor]) -> Any:
    match node:
        case {"tensor": key, "names": labels}:
            return names.renamed(tensors[key], tuple(labels))
        case {"tensor": key}:
            return tensors[key]
        case {"dict": pairs}:
            return {_decoded(key, tensors): _decoded(child, tensors) for key, child in pairs}
        case {"tuple": children}:
            return tuple(_decoded(children, tensors))
        case {"float": text}:
            return float(text)
        case dict():
            raise ValueError(f"its structure has an unknown entry with the fields {list(node)}")
    return [_decoded(child, tensors) for child in node] if isinstance(node, list) else node


def _bytes_of(array: Array) -> Any:
    return array.reshape(-1).view(np.uint8)


def _checksum(structure: str, arrays: Mapping[str, Array]) -> str:
    total = zlib.crc32(structure.encode())
    for key, array in sorted(arrays.items()):
        label = f"{key}:{array.dtype.name}:{','.join(map(str, array.shape))}:"
        total = zlib.crc32(_bytes_of(array), zlib.crc32(label.encode(), total))
    return f"{total:08x}"


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _sweep(folder: Path) -> None:
    for left in folder.glob(f"{_SCRATCH}*"):
        with suppress(OSError):  # it may be another user's, or have just gone
            if time.time() - left.stat().st_mtime > _ABANDONED:
                shutil.rmtree(left)


def save(obj: Any, path: str | os.PathLike[str]) -> None:
    """Writes nested dicts, lists and tuples of tensors, arrays, numbers, strings and None to a safetensors file.

    Until the new file is whole and on the disk, the previous one stays in place.
    """
    path = os.fsdecode(path)
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot save to {path}: it exists, and is not a regular file")
    arrays: dict[str, Array] = {}
    structure = json.dumps(_encoded(obj, (), arrays), separators=(",", ":"))
    metadata = {_VERSION: str(VERSION), _STRUCTURE: structure, _CHECKSUM: _checksum(structure, arrays)}
    _sweep(target.parent)
    try:
        with tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=target.parent) as scratch:
            (fresh := Path(scratch, "file")).touch()
            mode = stat.S_IMODE((target if target.exists() else fresh).stat().st_mode)
            safetensors.numpy.save_file(arrays, fresh, metadata | {"format": "pt"})  # which `transformers` asks for
            _sync(fresh)
            fresh.chmod(mode)
            fresh.replace(target)
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot save to {path}: {error}") from None
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    _sync(target.parent)


def _read(file: IO[bytes], header: Any) -> dict[str, Array]:
    """Reads straight into einloom's own memory: the library's loaders would hold the file twice, and copy it."""
    arrays = {}
    for key in header.offset_keys():
        entry = header.get_slice(key)
        if entry.get_dtype() not in _DTYPES:
            raise ValueError(f"einloom has no dtype for {key!r}, which is {entry.get_dtype()}")
        arrays[key] = allocator(tuple(entry.get_shape()), _DTYPES[entry.get_dtype()].numpy)()
    # The library has checked that the tensors follow one another, up to the end of the file.
    file.seek(-sum(array.nbytes for array in arrays.values()), os.SEEK_END)
    for key, array in arrays.items():
        if file.readinto(_bytes_of(array)) != array.nbytes:  # type: ignore[attr-defined]
            raise ValueError(f"it ends within {key!r}")
        if array.dtype == np.bool_ and _bytes_of(array).max(initial=0) > 1:
            raise ValueError(f"the bools of {key!r} are not all 0 or 1")
    return arrays


def _contents(file: IO[bytes], header: Any) -> Any:
    metadata = header.metadata() or {}
    own = [metadata.get(key) for key in (_VERSION, _STRUCTURE, _CHECKSUM)]
    version, structure, checksum = own
    if any(own) and version != str(VERSION):
        raise ValueError(f"it has format version {version}, and this einloom reads version {VERSION}")
    arrays = _read(file, header)
    if any(own) and checksum != _checksum(structure or "", arrays):
        raise ValueError("it is damaged: its checksum does not match its contents")
    tensors = {key: from_array(array) for key, array in arrays.items()}
    return _decoded(json.loads(structure), tensors) if structure else tensors


def load(path: str | os.PathLike[str], map_location: str | None = None) -> Any:
    """What `save` wrote, or the dict of tensors in any other safetensors file. No code from the file is ever run.

    The tensors are on the CPU, or on the device `map_location`.
    """
    path = os.fsdecode(path)
    while True:
        with open(path, "rb") as file:
            try:
                with safetensors.safe_open(path, "numpy") as header:
                    if os.path.samestat(os.fstat(file.fileno()), os.stat(path)):  # or else a save has just replaced it
                        contents = _contents(file, header)
                        break
            except (safetensors.SafetensorError, ValueError, TypeError, KeyError, RecursionError) as error:
                file.seek(0)
                hint = " It looks like a zip archive, such as `torch.save` writes." * (file.read(4) == b"PK\3\4")
                raise CheckpointError(f"cannot load {path}: {error}.{hint}") from None
    return tree.map_leaves(lambda leaf: leaf.to(device=map_location) if isinstance(leaf, Tensor) else leaf, contents)
