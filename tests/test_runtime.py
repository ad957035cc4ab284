"""Threads, processes, signals and memory."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from checks import python, script

import einloom as el
from einloom.runtime import buffers, threads

linux = pytest.mark.skipif(not os.path.exists("/proc/self/task"), reason="it reads Linux's /proc")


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


def test_python_threads_share_one_function_and_its_gradient():
    function, weight = el.jit(el.grad(lambda x, k: ((x @ weight) ** 2).sum() * k)), el.ones(200, 150)

    def work(n):
        return {function(el.ones(60 + turn % 3, 200), float(n))[-1, -1].item() for turn in range(30)}

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [{60_000 * n} for n in range(8)]


def test_python_threads_write_neighbouring_columns_at_once():
    x = el.zeros(50_000, 8)

    def work(column):
        for _ in range(100):
            x[:, column] += 1

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert np.all(x.numpy() == 100)


def test_a_forked_child_finishes():
    source = """
        import os
        x, square = el.ones(500, 500), el.jit(lambda x: x @ x)
        x @ x, square(x)
        if not (child := os.fork()):
            os._exit(int((x @ x + square(x)).sum().item() != 1000 * 250_000))
        print(os.waitpid(child, 0)[1])
    """
    assert script(source).strip() == "0"


WORKERS = """
import itertools, multiprocessing, signal, threading, time
import numpy as np, einloom as el

def compile_for_ever():
    for n in itertools.count():
        el.jit(lambda x: (x * n).sum(0))(np.ones((500, 500)))
        el.explain(el.exp, np.ones(9)).kernels[0].assembly

def work(x):
    signal.alarm(120)
    return x @ x + x

if __name__ == "__main__":
    threading.Thread(target=compile_for_ever, daemon=True).start()
    for method in ["fork"] * 5 + ["spawn"]:
        time.sleep(0.01)
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(pool.apply_async(work, [el.tensor(np.ones((200, 200)))]).get(120)[0, 0].item())
"""


def test_workers_start_and_the_program_ends_while_another_thread_compiles(tmp_path):
    (tmp_path / "workers.py").write_text(WORKERS)
    assert python(tmp_path / "workers.py").split() == ["201.0"] * 6


def test_the_program_ends_while_another_thread_computes():
    source = """
        import atexit, threading, time
        x = el.ones(300, 300)
        endless = el.jit(lambda x, n: el.scan(lambda c, _: (c @ x / 300, None), x, length=n)[0])
        endless(x, 2)
        threading.Thread(target=endless, args=(x, 10**12), daemon=True).start()
        time.sleep(0.3)
        atexit.register(lambda: print((x @ x)[0, 0].item()))
    """
    assert script(source).strip() == "300.0"


def test_a_signal_stops_a_long_program():
    """The timer counts CPU time, and a second signal, a second later for each thread, would end the process."""
    source = """
        import signal
        def interrupt(*_):
            signal.signal(signal.SIGVTALRM, signal.SIG_DFL)
            raise KeyboardInterrupt
        el.set_num_threads(2)
        x, y = el.ones(300, 300), el.ones(10**6)
        for function, endless in [
            (lambda n: el.scan(lambda c, _: (c @ x / 300, None), x, length=n)[0], 10**12),
            (lambda n: el.scan(lambda c, _: (c.sin(), None), x[0, 0], length=n)[0], 10**12),
            (lambda n: (y[:n, None] * y[:n]).exp().sum(1), 10**6),
        ]:
            function = el.jit(function)
            before = function(300).tolist()
            signal.signal(signal.SIGVTALRM, interrupt)
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.3, 2)
            try:
                function(endless)
            except KeyboardInterrupt:
                signal.setitimer(signal.ITIMER_VIRTUAL, 0)
                print(function(300).tolist() == before)
    """
    assert script(source).split() == ["True"] * 3


@linux
def test_idle_workers_sleep():
    source = """
        import os, time
        def states():
            return {open(f"/proc/self/task/{task}/stat").read().split()[2] for task in workers}
        others = set(os.listdir("/proc/self/task"))
        el.set_num_threads(4)
        x = el.ones(500, 500)
        workers = set(os.listdir("/proc/self/task")) - others
        for _ in range(2):
            x @ x
            while states() != {"S"}:
                time.sleep(0.01)
        print(len(workers), *{state for _ in range(1000) for state in states()})
    """
    assert script(source).split() == ["3", "S"]


@linux
def test_the_thread_count_follows_the_affinity():
    source = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); import einloom"
    assert python("-c", f"{source}; print(einloom.get_num_threads())").strip() == "1"


@pytest.mark.parametrize(
    ("groups", "files", "count"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "9900000 100000"}, 16),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "max 100000"}, 2),
        ("3:memory:/a\n2:cpu,cpuacct:/a", {"cpu,cpuacct/cpu.cfs_quota_us": "50000"}, 1),
        ("2:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, 16),
    ],
)
def test_the_thread_count_follows_the_quota(groups, files, count, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    files = {
        f"sys/fs/cgroup/{name}": text for name, text in {"cpu,cpuacct/cpu.cfs_period_us": "100000", **files}.items()
    }
    for name, text in {"proc/self/cgroup": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert threads.available_cpus(tmp_path) == count


@pytest.mark.parametrize(
    "make",
    [
        lambda: el.zeros(2**56),
        lambda: el.ones(2**40, 2**40),
        lambda: el.ones(1).expand(2**28, 2**28) + 1,
        lambda: el.tensor([2**55]).bincount(),
        lambda: el.jit(lambda: el.arange(2**54).sort().values[0] + 1)(),
        lambda: el.scan(lambda c, _: (c, c), el.ones(100), length=2**49),
    ],
)
def test_an_impossible_allocation_raises(make):
    with pytest.raises(MemoryError):
        make()


def test_a_block_is_reused_only_when_nothing_refers_to_it():
    x = el.ones(100_000)
    kept = (x + 1).numpy()[5:]
    address = (x + 2).numpy().ctypes.data
    assert (x + 3).numpy().ctypes.data == address and address % 64 == 0
    assert np.all(kept == 2)


def test_importing_loads_no_heavy_library():
    assert (
        script("import sys; print({'torch', 'llvmlite', 'ml_dtypes', 'opt_einsum'} & set(sys.modules))").strip()
        == "set()"
    )


def test_python_threads_never_get_one_block_at_once():
    def work(number):
        shape = (100 + number % 2, 99)  # two forms of one size of block
        for turn in range(3000):
            mine = buffers.allocator(shape, np.dtype(np.int64))()
            mine[0, 0] = mark = number << 32 | turn
            time.sleep(0)
            assert mine[0, 0] == mark and mine.shape == shape

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(work, range(6)))
    finally:
        sys.setswitchinterval(interval)
