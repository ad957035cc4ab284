"""One library's process. It prepares a case, hands back the result, and times it on request."""

import os
import statistics
import time
import traceback
import warnings

import numpy as np

from benchmarks import case as runners
from benchmarks import gpu
from benchmarks.cases import all_cases


def _arrays(result):
    if isinstance(result, tuple | list):
        return [array for each in result for array in _arrays(each)]
    result = result.cpu() if getattr(result, "is_cuda", False) else result
    result = result.float() if str(getattr(result, "dtype", "")).endswith("bfloat16") else result
    return [np.array(result.detach().numpy() if hasattr(result, "requires_grad") else result)]


def _seconds(call, budget, wait):
    """The median time of a call, from batches that each take about a millisecond and end with a `wait`."""
    started, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() - started < 0.03:  # this also wakes the threads
        call()
        wait()
        calls += 1
    count, samples = max(calls // 30, 1), []
    while len(samples) < 2 or time.perf_counter() - started < budget:
        before = time.perf_counter()
        for _ in range(count):
            call()
        wait()
        samples.append((time.perf_counter() - before) / count)
    return statistics.median(samples)


def serve(pipe, library, seed, device):
    warnings.simplefilter("ignore")
    os.environ["JAX_CPU_ENABLE_ASYNC_DISPATCH"] = "0"  # handing each call to another thread only adds to its time
    runners.device, on_cpu = device, device == "cpu"
    cases, calls = {case.name: case for case in (all_cases if on_cpu else gpu.cases)(seed)}, {}
    wait = (lambda: None) if on_cpu else gpu.waiter(library, device)
    while request := pipe.recv():
        action, name, runner = request
        case = cases[name]
        try:
            if action == "prepare":
                calls = {key: call for key, call in calls.items() if key[0] == name}
                call = calls[name, runner] = case.runners[runner](*case.arrays(seed))
                results = [] if case.measured else [array for _ in range(case.calls) for array in _arrays(call())]
                pipe.send(list(map(case.summary, results)))
            else:
                pipe.send(calls[name, runner]() if case.measured else _seconds(calls[name, runner], 0.15, wait))
        except Exception:
            pipe.send(RuntimeError(traceback.format_exc(limit=-3)))
