"""Threads, processes, memory and the kernel cache."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from checks import script

import einloom as el


def test_any_number_of_threads_gives_the_same_bits(rng):
    x, before = el.tensor(rng.standard_normal((3000, 300), np.float32)), el.get_num_threads()

    @el.jit
    def function(x):
        return x.sum(), x.sum(0), x.T @ x, x.softmax(1), el.rand(x.shape), el.randn(100_000)

    results = set()
    try:
        for count in (1, 2, 3, 7):
            el.set_num_threads(count)
            el.manual_seed(0)
            results.add(b"".join(each.numpy().tobytes() for each in function(x)))
    finally:
        el.set_num_threads(before)
    assert len(results) == 1
    with pytest.raises(ValueError, match="number of threads"):
        el.set_num_threads(0)


def test_python_threads_call_and_compile_at_once():
    def work(n):
        x, function = el.full((200 + n, 300), 1.0), el.jit(lambda x: (x @ x.T).amax() + n)
        return {function(x).item() for _ in range(50)}

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [{300 + n} for n in range(8)]


def test_a_forked_child_finishes():
    source = """
        import os
        x = el.ones(500, 500)
        x @ x
        if not (child := os.fork()):
            os._exit(int((x @ x + x).sum().item() != 501 * 250_000))
        print(os.waitpid(child, 0)[1])
    """
    assert script(source).strip() == "0"


def test_a_signal_stops_a_long_program():
    source = """
        import signal
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        x = el.ones(300, 300)
        endless = el.jit(lambda x, n: el.scan(lambda c, _: (c @ x / 300, None), x, length=n)[0])
        endless(x, 2)
        signal.setitimer(signal.ITIMER_REAL, 1)
        try:
            endless(x, 10**12)
        except KeyboardInterrupt:
            print(endless(x, 2)[0, 0].item())
    """
    assert script(source).strip() == "1.0"


def test_kernels_come_from_disk_and_a_bad_entry_costs_a_compile(tmp_path):
    def run(folder=tmp_path):
        return script(
            "print((el.asarray(np.ones(9)) + 1).numpy().sum(), *el.cache_info())", EINLOOM_CACHE_DIR=str(folder)
        ).split()

    assert run() == ["18.0", "1", "0"]
    assert run() == ["18.0", "0", "1"]
    for entry in tmp_path.iterdir():
        entry.write_bytes(entry.read_bytes()[:-100])
    assert run() == ["18.0", "1", "0"]
    for entry in tmp_path.iterdir():
        entry.chmod(0o666)  # anyone could have written it
    assert run() == ["18.0", "1", "0"]
    assert run(next(tmp_path.iterdir()) / "not a folder") == ["18.0", "1", "0"]


def test_a_block_is_reused_only_when_nothing_refers_to_it():
    x = el.ones(100_000)
    kept = (x + 1).numpy()[5:]
    address = (x + 2).numpy().ctypes.data
    assert (x + 3).numpy().ctypes.data == address and address % 64 == 0
    assert np.all(kept == 2)


def test_memory_stays_flat():
    x, function = el.ones(50, 200), el.jit(lambda x, k: (x * k).softmax(1) @ x.T)
    function(x, 1.0), x + 1.0
    tracemalloc.start()
    try:
        for n in range(5000):
            function(x + float(n), float(n))
        assert tracemalloc.get_traced_memory()[0] < 200_000
    finally:
        tracemalloc.stop()


def test_importing_loads_no_heavy_library():
    assert (
        script("import sys; print({'torch', 'llvmlite', 'ml_dtypes', 'opt_einsum'} & set(sys.modules))").strip()
        == "set()"
    )
