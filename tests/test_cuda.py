"""Tensors on a GPU: moving them, mixing devices, errors, memory and DLPack. The emulator stands in for the driver."""

import copy
import ctypes
import gc
import inspect
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from checks import assert_close, script
from cuda.bindings import driver as bindings
from emulator import Driver, emulated
from emulator.ptx import Kernel

import einloom as el
from einloom.core.dlpack import _described
from einloom.runtime.cuda.gpu import block_size


@pytest.fixture(scope="module", autouse=True)
def driver():
    with emulated() as made:
        yield made


@pytest.fixture
def watched(driver):
    """The emulator, with an empty record of calls."""
    if driver is None:
        pytest.skip("this looks at the emulator")
    el.cuda.synchronize()
    driver.calls.clear()
    return driver


def matrix(device="cuda"):
    return el.arange(12.0, device=device).view(3, 4)


def test_the_emulator_has_the_signatures_of_the_bindings():
    source = "".join(path.read_text() for path in Path(el.__file__).parent.rglob("*.py") if "cuda" in str(path))
    called = set(re.findall(r'["\.](cu[A-Z]\w+)', source))
    assert called == {name for name in vars(Driver) if name.startswith("cu")}
    documented = script(
        f"""
        from cuda.bindings import driver
        for name in {sorted(called)}:
            print(getattr(driver, name).__doc__.strip().splitlines()[0])
        """
    )
    for line in documented.splitlines():
        name, parameters = re.fullmatch(r"(\w+)\((.*)\)", line).groups()
        wanted = [re.findall(r"\w+", each.partition(":")[0])[-1] for each in parameters.split(",") if each]
        assert list(inspect.signature(getattr(Driver, name)).parameters)[1:] == wanted


def test_without_a_gpu_the_error_says_so():
    output = script(
        """
        import sys
        print(el.cuda.is_available(), el.cuda.device_count(), el.ones(2).pin_memory().is_pinned())
        for attempt in (lambda: el.ones(2).cuda(), lambda: el.zeros(2, device="cuda"), el.cuda.synchronize):
            try:
                attempt()
            except el.cuda.CudaError as error:
                print(error)
        sys.modules["cuda.bindings"] = None
        try:
            el.ones(2).cuda()
        except el.cuda.CudaError as error:
            print(error)
        """,
        CUDA_VISIBLE_DEVICES="",
    ).splitlines()
    assert output[0] == "False 0 False" and len(output) == 5
    assert all("NVIDIA" in line for line in output[1:4]) and "pip install 'einloom[cuda]'" in output[4]


def test_moving_between_devices():
    x = matrix("cpu")
    for moved in (x.cuda(), x.to("cuda"), x.to("cuda:0"), x.to(0), x.to(torch.device("cuda")), x.to(matrix())):
        assert (moved.device, moved.device.type, moved.device.index, moved.is_cuda) == ("cuda:0", "cuda", 0, True)
        assert moved.cuda() is moved and moved.to("cuda") is moved and moved.cpu().tolist() == x.tolist()
    assert x.cpu() is x and x.device == "cpu" and x.device.index is None
    assert x.to("cuda", el.float16).to("cpu", el.int32).dtype is el.int32
    assert x.T.cuda().stride() == x.T.stride() and x.rename("a", "b").cuda().cpu().names == ("a", "b")
    for view in (lambda x: x[::-1, 1::2], lambda x: x[:, :1].expand(3, 5), lambda x: x[:0], lambda x: x[1, 2]):
        assert view(x).cuda().tolist() == view(x.cuda()).cpu().tolist() == view(x.cuda()).tolist() == view(x).tolist()
    assert el.tensor([x.cuda()[0, 1], x.cuda().sum()]).tolist() == [1, 66]
    assert repr(x.cuda()[0, :2]) == "tensor([0., 1.], device='cuda:0')"
    with pytest.raises(TypeError, match=r"\.cpu\(\)"):
        np.asarray(x.cuda())
    with pytest.raises(ValueError, match="'cpu', 'cuda' or 'cuda:N'"):
        x.to("gpu")
    with pytest.raises(el.cuda.CudaError, match="no device 'cuda:99'"):
        x.to("cuda:99")


def test_other_kinds_of_tensor_move_whole_or_not_at_all():
    q = el.quantize_per_channel(matrix("cpu"), el.ones(3), el.arange(3), 0, el.qint8).cuda()
    assert q.dequantize().is_cuda and q.cpu().dequantize().tolist() == q.dequantize().tolist() == matrix().tolist()
    assert el.nested.nested_tensor([[1, 2], [4]]).cuda().sum(1).tolist() == [3, 4]
    with pytest.raises(el.cuda.DeviceError, match="sparse tensor cannot move"):
        matrix("cpu").to_sparse().cuda()


def test_copies_keep_the_device():
    x = matrix()
    for made in (pickle.loads(pickle.dumps(x)), copy.deepcopy(x), x.clone(), el.tensor(x), x.clone().resize_(4, 4)):
        assert made.is_cuda and made.flatten()[:12].tolist() == x.flatten().tolist()


@pytest.mark.parametrize(
    "source",
    [
        "el.zeros(2, 3, **on)", "el.ones(2, **on)", "el.full((2,), 1.5, **on)", "el.empty(0, 3, **on)",
        "el.arange(5, **on)", "el.linspace(0, 1, 5, **on)", "el.eye(3, **on)", "el.scalar_tensor(2, **on)",
        "el.tensor([1, 2], **on)", "el.asarray(np.ones(3), **on)", "el.ones_like(el.zeros(3), **on)",
        "el.rand(70, **on)", "el.randint(9, (70,), **on)", "el.randperm(70, **on)", "el.rand_like(el.zeros(3, **on))",
        "el.zeros_like(el.ones(3, **on))", "el.ones(2, out=el.empty(0, **on))", "el.randn(70, **on)",
        "el.arange(9, **on).nonzero()", "el.unique(el.arange(9, **on) // 2, return_counts=True)[1]",
        "el.arange(9, **on).bincount()", "el.einsum('(a b) -> b a', el.arange(6, **on), a=2)",
        "el.aten._standard_gamma(el.full((50,), 2.0, **on))", "el.nn.functional.dropout(el.ones(50, **on))",
    ],
)  # fmt: skip
def test_factories_give_the_same_values_on_each_device(source):
    results = []
    for device in ("cpu", "cuda:0"):
        el.manual_seed(0)
        results.append(eval(source, {"el": el, "np": np, "on": {"device": device}}))
        assert results[-1].device == device
    assert_close(results[1].cpu(), results[0])


def test_mixed_devices():
    x, host = matrix(), matrix("cpu")
    attempts = [lambda: x + host, lambda: host @ x.T, lambda: el.cat([x, host]), lambda: el.exp(x, out=host)]
    attempts += [lambda: x + np.ones(4), lambda: el.jit(el.mul)(x, host), lambda: el.einsum("i j, i j -> ", x, host)]
    for attempt in attempts:
        with pytest.raises(el.cuda.DeviceError, match=r"on cpu and another is on cuda:0; move one"):
            attempt()
    assert_close((x * el.tensor(2.0)).cpu(), host * 2)
    assert x[el.tensor([2, 0])].is_cuda and x[[2, 0]].tolist() == host[[2, 0]].tolist()
    assert x[host > 5].tolist() == x[x > 5].tolist() == host[host > 5].tolist()
    assert x[el.tensor(1, device="cuda")].tolist() == host[1].tolist()
    x[:, 1] = el.tensor([7, 8, 9])
    host[1:].copy_(x[:2])
    assert host.device == "cpu" and host[:, 1].tolist() == [1, 7, 8]


def test_a_traced_function_can_use_both_devices():
    steps = el.tensor(0)

    def step(host):
        steps.add_(1)
        on_gpu = host.cuda() * steps
        return on_gpu.sum(0), on_gpu.cpu(), host + 1

    compiled, host = el.jit(step), matrix("cpu")
    for turn in (1, 2):
        total, back, near = compiled(host)
        assert [each.device for each in (total, back, near, steps)] == ["cuda:0", "cpu", "cpu", "cpu"]
        assert_close((total.cpu(), back, near, steps), ((host * turn).sum(0), host * turn, host + 1, turn))


def test_two_gpus(watched):
    first, second = matrix("cuda:0"), matrix("cuda:1")
    assert (second.maximum(second * 2) - first.to("cuda:1")).tolist() == first.tolist() and second.cuda() is second
    assert el.cuda.get_device_capability(1) == (7, 5) and not watched.contexts
    with pytest.raises(el.cuda.DeviceError, match="cuda:1"):
        first + second


def test_a_warm_call_only_launches(watched):
    step = el.jit(lambda x, i, rate: x.sub_(el.randn_like(x) * x[i] * rate / el.tensor(2.0)))
    x, i = matrix(), el.tensor([2, 0, 1], device="cuda")
    step(x, i, 0.1)
    watched.calls.clear()
    for rate in (0.2, 0.3):
        step(x, i, rate)
    assert {name for name, _ in watched.calls} == {"cuLaunchKernel"}


def test_transforms():
    def loss(w, x):
        return el.scan(lambda h, row: ((h * w + row).sin(), None), w * 0, x)[0].sum()

    def reading(x):
        return (x * x).sum() if x.sum().item() > 0 else x.sum()

    def everything(x):
        pulled = el.vjp(el.sin, x)[1](x)
        each = el.vmap(el.grad(loss), (0, None))(x, x)
        return el.value_and_grad(loss)(x[0], x), each, el.jvp(el.exp, (x,), (x,)), pulled, el.grad(reading)(x)

    found = el.core.tree.leaves(everything(matrix() / 9))
    assert all(each.is_cuda for each in found)
    assert_close([each.cpu() for each in found], el.core.tree.leaves(everything(matrix("cpu") / 9)))


def test_writes_through_views_and_overlapping_arguments():
    shift, results = el.jit(lambda a, b: a.add_(b)), []
    for device in ("cuda", "cpu"):
        x, y = el.arange(600.0, device=device), el.ones(599, device=device)
        shift(x[1:], y)
        shift(x[1:], x[:-1])
        x[4:].view(-1, 4)[:, 1] *= 2
        results.append(x.tolist())
    assert results[0] == results[1]


def test_a_model_trains_as_on_the_cpu():
    class Model(el.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.norm, self.late = el.nn.Linear(4, 8), el.nn.BatchNorm1d(8), el.param()

        def forward(self, x):
            hidden = el.nn.functional.dropout(self.norm(self.first(x)).relu(), 0.2)
            return el.einsum("n i, i o -> n o", hidden, self.late, o=3)

    def train(device):
        el.manual_seed(0)
        model, x, labels = Model().to(device), matrix(device).sin(), el.tensor([0, 2, 1], device=device)
        model(x)
        optimiser = el.optim.Adam(model.parameters(), 0.05)

        def step():
            loss, gradients = el.value_and_grad(lambda model: el.nn.functional.cross_entropy(model(x), labels))(model)
            optimiser.step(gradients)
            return loss

        compiled = el.jit(step)
        losses = [step().item(), compiled().item(), compiled().item()]
        assert {each.device.type for each in model.state_dict().values()} == {device}
        return losses, model.late.cpu(), model.norm.running_var.cpu()

    assert_close(train("cuda"), train("cpu"), 1e-4)


@pytest.mark.parametrize("wait", [el.cuda.synchronize, lambda: matrix().cpu(), lambda: matrix().sum().item()])
def test_a_bad_index_raises_at_the_next_synchronisation(wait):
    x, bad, worse = matrix(), el.tensor([0, 7], device="cuda"), el.tensor([9, 0], device="cuda")
    x[bad] = -1.0
    x[worse]
    x[bad * 0, 0] = 5.0
    with pytest.raises(IndexError, match="index 7"):
        wait()
    el.cuda.synchronize()
    assert x[0, 0] == 5 and x.min() == 1  # the bad write did nothing, and the good one after it happened


def test_a_check_that_follows_a_call_to_the_host_still_raises():
    look_up = el.jit(lambda x: x[x.norm("nuc").long()] + 1)
    look_up(matrix())
    with pytest.raises(IndexError, match="index 24"):
        el.cuda.synchronize()


def test_a_copy_into_part_of_the_cpus_memory_leaves_the_rest_alone(watched, monkeypatch):
    """Another thread changes the other elements while the GPU works."""
    host, values, launch = np.zeros(6, np.float32), el.arange(3.0, device="cuda"), Kernel.launch
    monkeypatch.setattr(Kernel, "launch", lambda *arguments: host[1::2].fill(9) or launch(*arguments))
    el.asarray(host)[::2].copy_(values)
    assert host.tolist() == [0, 9, 1, 9, 2, 9]


def test_part_of_a_tensor_is_written_in_a_scan():
    x = matrix()
    el.scan(lambda c, row: (c, x[row, ::2].neg_()), 0.0, el.tensor([2, 0], device="cuda"))
    assert x.tolist() == [[0, 1, -2, 3], [4, 5, 6, 7], [-8, 9, -10, 11]]


def test_a_bad_index_on_the_cpu_raises_at_once():
    with pytest.raises(IndexError, match="index 7"):
        matrix()[[7]]


def test_memory_is_reused_and_given_back(watched):
    gc.collect()
    el.cuda.empty_cache()
    before, x = el.cuda.memory_allocated(), el.zeros(10_000, device="cuda")
    assert el.cuda.memory_allocated() == el.cuda.memory_reserved() == before + 40_000
    for _ in range(5):
        x = x + 1
    part, x = x[:5], None
    assert (el.cuda.memory_allocated(), el.cuda.memory_reserved()) == (before + 40_000, before + 80_000)
    del part
    free = el.cuda.mem_get_info()[0]
    el.cuda.empty_cache()
    assert el.cuda.memory_reserved() == before and el.cuda.mem_get_info()[0] == free + 80_000
    assert all(size <= block_size(size) <= max(size * 9 / 8, size + 512) for size in (0, 1, 513, 70_001, 10**9 + 1))


def test_exhausted_memory():
    free = el.cuda.mem_get_info()[0]
    with pytest.raises(el.cuda.OutOfMemoryError, match=r"cuda:0 is out of memory: [\d,]+ bytes are needed"):
        el.zeros(free, device="cuda")
    for share in (0.55, 0.65):  # the second fits only once the first has left the cache
        el.runtime.cuda.memory.allocator_on(matrix().device, (int(free * share),), np.dtype(np.uint8))()
    el.cuda.empty_cache()
    assert matrix().sum() == 66


def test_pinned_memory_outlives_its_copy(driver):
    pinned = matrix("cpu").T.pin_memory()
    assert pinned.is_pinned() and pinned[1:].is_pinned() and pinned.pin_memory() is pinned
    assert not matrix("cpu").is_pinned() and pinned.stride() == (1, 4)
    moved = pinned.to("cuda", non_blocking=True)
    assert driver is None or driver.queued
    del pinned
    el.zeros(4, 3).pin_memory()
    assert moved.tolist() == matrix("cpu").T.tolist()
    el.cuda.synchronize()
    el.cuda.empty_cache()
    assert driver is None or not (driver.pinned or driver.events)


def test_threads_share_the_gpu():
    def work(number):
        return sum((el.full((300,), float(number), device="cuda") * 2).sum().item() for _ in range(5))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(8))) == [3000 * number for number in range(8)]


class Foreign:
    """Another library's array on the GPU."""

    def __init__(self, tensor):
        self.tensor, self.streams = tensor, []

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()

    def __dlpack__(self, stream=None, **options):
        self.streams.append(stream)
        return self.tensor.__dlpack__(stream=stream, **options)


@pytest.mark.parametrize("dtype", [el.float32, el.bfloat16, el.bool])
def test_dlpack_shares_memory_and_keeps_it_alive(dtype):
    x = matrix().to(dtype)
    foreign = Foreign(x.T[1:])
    shared = el.from_dlpack(foreign)
    assert foreign.__dlpack_device__() == (2, 0) and foreign.streams[-1] == 1
    assert (shared.device, shared.dtype, shared.stride()) == ("cuda:0", dtype, (1, 4))
    shared[0].zero_()
    assert not x[:, 1].any() and (foreign * shared).is_cuda
    wanted, held = shared.tolist(), el.cuda.memory_allocated()
    del x, foreign
    assert el.ones(12, dtype=dtype, device="cuda").all() and shared.tolist() == wanted
    del shared
    assert el.cuda.memory_allocated() < held


def test_dlpack_export_describes_the_gpu_and_orders_streams(watched):
    x = matrix()[1:]
    for stream in (None, 1, -1):
        capsule = x.__dlpack__(stream=stream, max_version=(1, 0))
    words = (ctypes.c_int32 * 5).from_address(_described(capsule))
    assert ctypes.c_size_t.from_buffer(words).value == x._array.address and words[2:] == [2, 0, 2]
    assert not watched.count("cuStreamWaitEvent")
    x.__dlpack__(stream=4096)
    assert [name for name, _ in watched.calls[-3:]] == ["cuEventRecord", "cuStreamWaitEvent", "cuEventDestroy"]
    assert watched.calls[-2][1][0] == 4096
    assert np.from_dlpack(x, device="cpu").tolist() == x.tolist()
    with pytest.raises(BufferError):
        x[::-1].__dlpack__(copy=False)


def test_exchange_with_pytorch(driver):
    if driver is not None:
        pytest.skip("PyTorch needs a real GPU")
    assert int(bindings.CU_STREAM_LEGACY) == 1
    with torch.cuda.stream(torch.cuda.Stream()):
        theirs = torch.ones(4096, 4096, device="cuda")
        ours = el.from_dlpack(theirs @ theirs)
        assert torch.from_dlpack(ours @ ours).eq(4096.0**3).all()
