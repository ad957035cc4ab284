"""The kernel cache holds executable code. Whatever is wrong with it costs a compile and nothing else."""

import gc
import os
import resource
import shutil
import signal
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from checks import python

import einloom as el
from einloom.codegen.machine import llvm
from einloom.compiler.target import Target
from einloom.runtime import cache

CODE = bytes(range(256)) * 20


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("EINLOOM_CACHE_DIR", str(tmp_path / "kernels"))
    yield tmp_path / "kernels"
    cache._fingerprint.cache_clear()


def is_stored(key="key"):
    code, loaded = cache.cached_code(key, lambda: CODE)
    assert code == CODE
    return loaded


def run(**environment):
    source = "import einloom as el; print((el.tensor([1.0, 2.0]) + 1).numpy().sum(), *el.cache_info())"
    return python("-c", source, **environment).split()


def test_processes_race_to_write_and_a_later_one_compiles_nothing(folder):
    with ThreadPoolExecutor(3) as pool:
        assert [output[0] for output in pool.map(lambda _: run(), range(3))] == ["5.0"] * 3
    assert run() == ["5.0", "0", "1"]
    assert len(list(folder.iterdir())) == 2  # the kernel and the runner


def test_a_reader_sees_a_whole_entry_while_others_replace_it(folder):
    is_stored()
    (entry,) = folder.iterdir()
    with ThreadPoolExecutor(4) as pool:
        writes = [pool.submit(cache._write, entry, CODE) for _ in range(200)]
        assert all(is_stored() for _ in range(200)) and not any(write.exception() for write in writes)
    assert list(folder.iterdir()) == [entry]


def test_it_is_private_whatever_the_umask(folder):
    before = os.umask(0)
    try:
        is_stored()
    finally:
        os.umask(before)
    assert [path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())] == [0o700, 0o600]


def _from_another_key(entry):
    is_stored("other")
    shutil.copy(next(path for path in entry.parent.iterdir() if path != entry), entry)


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: entry.write_bytes(b""),
        lambda entry: entry.write_bytes(entry.read_bytes()[:-1]),
        lambda entry: entry.write_bytes(entry.read_bytes()[:-1] + b"!"),
        lambda entry: entry.chmod(0o666),
        lambda entry: shutil.rmtree(entry.parent),
        _from_another_key,
    ],
)
def test_a_bad_entry_is_replaced(damage, folder):
    assert (is_stored(), is_stored()) == (False, True)
    damage(*folder.iterdir())
    assert (is_stored(), is_stored()) == (False, True)


def test_another_users_entry_is_never_run(monkeypatch):
    is_stored()
    other = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: other)
    assert not is_stored()


def test_a_full_disk_leaves_nothing_behind(folder):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        stored = is_stored(), is_stored()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert stored == (False, False) and not list(folder.iterdir())


def test_a_home_that_cannot_be_written():
    assert run(EINLOOM_CACHE_DIR="", XDG_CACHE_HOME="", HOME=os.devnull) == ["5.0", "1", "0"]


def test_its_size_is_bounded_and_the_oldest_entries_go(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 200 * len(CODE))
    folder.mkdir()
    (folder / "notes.txt").write_text("not a kernel")
    for number in range(400):
        is_stored(str(number))
    assert 150 * len(CODE) * 0.9 < sum(path.stat().st_size for path in folder.iterdir()) < 1.3 * cache.MAX_BYTES
    assert is_stored("399") and not is_stored("0") and (folder / "notes.txt").exists()


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [(llvm(), "llvm_version_info", (99, 0, 0)), (cache, "host_target", lambda: Target("x86_64", "other", ""))],
)
def test_the_key_has_llvms_version_and_the_cpu(owner, name, value, monkeypatch):
    is_stored()
    monkeypatch.setattr(owner, name, value)
    cache._fingerprint.cache_clear()
    assert not is_stored()


def test_the_key_has_the_source_that_was_imported(tmp_path):
    package = shutil.copytree(Path(el.__file__).parent, tmp_path / "einloom")
    edit = f"open({str(package / 'compiler/lower/maths.py')!r}, 'a').write('# edited')"
    use = "from einloom.runtime.cache import cached_code; print(cached_code('key', bytes)[1])"
    assert python("-c", f"import einloom; {edit}; {use}", PYTHONPATH=str(tmp_path)).strip() == "False"
    assert python("-c", use, PYTHONPATH=str(tmp_path)).strip() == "False"


def test_a_kernel_is_unloaded_once_no_plan_needs_it(monkeypatch):
    monkeypatch.setattr(cache, "_latest", deque(maxlen=2))
    x, kept = el.ones(3), el.jit(lambda x: x * 70_000)
    kept(x)
    before = len(cache._in_use)
    for n in range(70_001, 70_021):
        assert el.jit(lambda x, n: x * n)(x, n)[0].item() == n
    gc.collect()
    assert len(cache._in_use) <= before + 2
    monkeypatch.setattr(cache, "MAX_IN_USE", 1)
    with pytest.raises(MemoryError, match="kernels are in use"):
        el.jit(lambda x: x * 69_999)(x)
    assert not cache._unused and kept(x)[0].item() == 70_000
