import math
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import einloom as el
from einloom.ir.dtype import DTYPES
from einloom.runtime.buffers import private_block

VERSION_1 = Path(__file__).parent / "data" / "version-1.safetensors"


def sample():
    grid = np.arange(6).reshape(2, 3)
    return {
        "model": {"0.weight": el.tensor(grid, el.float32).T, "0.bias": el.tensor([0.5, -1], el.bfloat16)},
        "model.0.bias": el.tensor([True, False], names=("flag",)),
        "__metadata__": el.tensor(7, el.uint64),
        "history": [0.1, -0.0, math.inf, math.nan, 2**70, True, None, "naïve \ud800 text"],
        3: ({}, [], (), {(1, "k"): el.zeros(0, 2)}),
    }


def described(value):
    """Tells apart everything that a checkpoint keeps."""
    if isinstance(value, el.Tensor):
        return value.dtype, value.shape, value.names, value.numpy().tobytes()
    if isinstance(value, dict):
        return [(repr(key), described(child)) for key, child in value.items()]
    return (type(value), *map(described, value)) if isinstance(value, list | tuple) else repr(value)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@pytest.mark.parametrize("value", [sample(), el.tensor(1.5), 3, None, {}])
def test_what_is_saved_comes_back(value, path):
    el.save(value, path)
    assert described(el.load(path)) == described(value) and os.listdir(path.parent) == [path.name]


def test_a_path_may_be_bytes(path):
    el.save(3, bytes(path))
    assert el.load(bytes(path)) == 3


def test_version_1_still_loads():
    assert described(el.load(VERSION_1)) == described(sample())


def test_any_dtype_and_strides_cross_to_other_libraries_and_back(path):
    grid = np.arange(24).reshape(4, 6) % 5
    tensors = {each.name: el.tensor(grid, each).T[::2] for each in DTYPES}
    tensors |= {"swapped": grid.astype(">f4")[::-1], "expanded": el.tensor([1, 2]).expand(3, 2)}
    el.save(tensors, path)
    theirs = safetensors.torch.load_file(path)
    assert {name: each.tolist() for name, each in theirs.items()} == {
        name: each.tolist() for name, each in tensors.items()
    }
    safetensors.torch.save_file(theirs, path)
    loaded = el.load(path)
    assert all(described(loaded[name]) == described(el.tensor(each)) for name, each in tensors.items())
    safetensors.torch.save_file({"z": torch.ones(1, dtype=torch.complex64)}, path)
    with pytest.raises(el.CheckpointError, match=r"run.safetensors: einloom has no dtype for 'z'"):
        el.load(path)


def test_saved_and_loaded_weights_can_keep_packed_copies(path):
    weight = el.zeros(100, 100)
    el.save([weight], path)
    assert all(private_block(each._array) is not None for each in (weight, *el.load(path)))


def test_no_damage_to_one_byte_goes_unnoticed(path):
    whole = VERSION_1.read_bytes()
    flipped = [whole[:n] + bytes([whole[n] ^ 1]) + whole[n + 1 :] for n in range(len(whole))]
    for data in [*flipped, *(whole[:n] for n in range(0, len(whole), 7)), whole + b"\0"]:
        path.write_bytes(data)
        try:
            loaded = el.load(path)
        except el.CheckpointError as error:
            assert str(path) in str(error)
        else:
            assert described(loaded) == described(sample())


def test_other_files_are_refused_by_name(path):
    with pytest.raises(FileNotFoundError, match=r"run\.safetensors"):
        el.load(path)
    torch.save({}, path)
    with pytest.raises(el.CheckpointError, match=r"run\.safetensors.*torch\.save"):
        el.load(path)
    safetensors.torch.save_file({}, path, {"einloom.version": "2"})
    with pytest.raises(el.CheckpointError, match="format version 2"):
        el.load(path)


def test_a_refused_save_leaves_the_previous_file(path):
    el.save(1, path)
    with pytest.raises(TypeError, match=r"the Linear at 'a.0'; save its `state_dict\(\)`"):
        el.save({"a": [el.nn.Linear(1, 1)]}, path)
    endless = []
    endless.append(endless)
    with pytest.raises(ValueError, match="hold themselves"):
        el.save(endless, path)
    with pytest.raises(FileNotFoundError, match=r"absent/run'"):
        el.save(1, path.parent / "absent" / "run")
    with pytest.raises(ValueError, match="not a regular file"):
        el.save(1, path.parent)
    assert el.load(path) == 1 and os.listdir(path.parent) == [path.name]


def test_a_save_keeps_links_and_permissions(path):
    (plain := path.with_name("plain")).touch()
    el.save(1, path)
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    (link := path.with_name("latest")).symlink_to(path)
    el.save(2, link)
    assert link.is_symlink() and el.load(path) == 2 and path.stat().st_mode & 0o777 == 0o640


def test_a_save_that_is_killed_or_out_of_room_leaves_the_previous_file(path):
    el.save("previous", path)
    source = f"""
import resource, signal, einloom as el, numpy as np
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
try:
    el.save(np.zeros(1 << 20), {str(path)!r})
except OSError as error:
    print(error, flush=True)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # from here on, the write that passes the limit kills the process
el.save(np.zeros(1 << 20), {str(path)!r})
"""
    result = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, timeout=300)
    assert result.returncode == -signal.SIGXFSZ and str(path) in result.stdout
    assert el.load(path) == "previous"
    (left,) = path.parent.glob(".einloom-save-*")
    os.utime(left, (time.time() - 4000,) * 2)
    el.save("next", path)
    assert os.listdir(path.parent) == [path.name]
