"""What each rank of tests/test_distributed.py runs: the function that the command line names."""

import os
import signal
import sys
import time
from datetime import timedelta

import numpy as np
from checks import assert_close

import einloom as el
import einloom.distributed as dist
import einloom.nn.functional as F
from einloom import nn


def collectives():
    def result(collective, values, *args, dtype=None):
        collective(tensor := el.tensor(values[rank], dtype), *args)
        return tensor.tolist()

    assert el.get_num_threads() <= max(len(os.sched_getaffinity(0)) // 2, 1)
    assert result(dist.all_reduce, [[1, 2**60], [3, 1]]) == [4, 2**60 + 1]
    assert result(dist.all_reduce, [1, 2], dist.ReduceOp.AVG, dtype=el.bfloat16) == 1.5
    assert result(dist.all_reduce, [[True, True], [False, True]], dist.ReduceOp.PRODUCT) == [False, True]
    assert str(result(dist.all_reduce, [[np.nan, 1, 1], [1, np.nan, 2]], dist.ReduceOp.MAX)) == "[nan, nan, 2.0]"
    assert result(dist.reduce, [2, 3], 1) == [2, 5][rank]
    assert result(dist.broadcast, [1.0, 2.0], 1) == 2
    assert result(dist.reduce_scatter_tensor, [[0], [0]], el.tensor([1, 10]) + rank) == [[3], [21]][rank]
    assert str(result(dist.all_gather_into_tensor, [[1.0, 1.0]] * 2, el.tensor([-0.0, 2.0][rank]))) == "[-0.0, 2.0]"
    parts, objects, strided = [el.zeros(1), el.zeros(2)], [rank], np.ones((2, 2))
    dist.all_gather(parts, el.ones(rank + 1) * (rank + 5))
    assert [part.tolist() for part in parts] == [[5], [6, 6]]
    dist.all_reduce(strided[:, 0])
    assert strided.tolist() == [[2, 1], [2, 1]]
    dist.broadcast_object_list(objects, 1)
    dist.all_gather_object(objects, (rank, *objects))
    assert objects == [(0, 1), (1, 1)]
    share = el.ones(rank * 4)  # that of rank 0 is empty
    loss, grads = el.value_and_grad(lambda w: dist.mean_loss((share * w * w).mean(), len(share)))(el.tensor(3.0))
    dist.all_reduce_gradients(grads)
    assert (loss.item(), grads.item()) == (9, 6)
    dist.all_reduce_gradients([sparse := el.sparse_coo_tensor([[3]], [2.0 * rank], (5,))])
    assert sparse.to_dense().tolist() == [0, 0, 0, 1, 0]

    @el.jit
    def unused(x):  # rank 1 has no use for the first result, and wants the others in the opposite order
        values = [x * scale for scale in (1, 10, 100)]
        for value in values:
            dist.all_reduce(value)
        return values[:0:-1] if rank else values

    assert [each.item() for each in unused(el.tensor(1))] == [[2, 20, 200], [200, 20]][rank]


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = (nn.Sequential(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3)) for _ in range(2))
        self.head = nn.Linear(3, 2)

    def forward(self, x):
        return self.head((self.left(x).tanh() * self.right(x)).mean(2))


def training():
    rng = np.random.default_rng(0)
    x, labels = rng.standard_normal((7, 2, 4), np.float32) + 3, rng.integers(0, 2, 7)
    share = slice(2) if rank else slice(2, None)

    def trained(parallel):
        el.manual_seed(rank * parallel)
        model = dist.SyncBatchNorm.convert_sync_batchnorm(Branches()) if parallel else Branches()
        optimiser = el.optim.SGD(model.parameters(), 0.5, 0.9)
        if parallel:
            dist.broadcast_module(model)

        def loss_of(model, x, labels):
            loss = F.cross_entropy(model(x), labels)
            return dist.mean_loss(loss, len(x)) if parallel else loss

        def step(x, labels):
            loss, grads = el.value_and_grad(loss_of)(model, x, labels)
            if parallel:
                dist.all_reduce_gradients(grads, 1e-4)
            optimiser.step(grads)
            return loss

        compiled, batch = el.jit(step), (x[share], labels[share]) if parallel else (x, labels)
        return [run(*batch) for run in (compiled, compiled, step if parallel else compiled)], model.state_dict()

    found, copies = trained(True), []
    assert_close(found, trained(False))
    dist.all_gather_object(copies, found)
    assert_close(*copies, 0)


def accumulation():
    """Two backward passes in one program are independent, and must still run in one order on every rank."""
    x = np.random.default_rng(0).standard_normal((4, 3), np.float32)

    def gradient(norm, pooled, x):
        el.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 4), norm(4), nn.Tanh())
        once = el.grad(lambda model, x: pooled(model(x).square().mean(), len(x)))
        return el.jit(lambda x: [once(model, x), once(model, x * x)])(x)

    found = gradient(dist.SyncBatchNorm, dist.mean_loss, x[1:] if rank else x[:1])
    dist.all_reduce_gradients(found)
    assert_close(found, gradient(nn.BatchNorm1d, lambda loss, weight: loss, x))


def raises():
    assert rank == 0, "this rank fails"
    time.sleep(600)


def exits():
    sys.exit(0) if rank else dist.all_reduce(el.ones(1))


def killed():
    os.kill(os.getpid(), signal.SIGKILL) if rank else dist.barrier()


def disagrees():
    dist.all_reduce(el.ones(1 + rank))


def stalls():
    time.sleep(600) if rank else dist.barrier()


if __name__ == "__main__":
    dist.init_process_group(timeout=timedelta(seconds=1 if "stalls" in sys.argv else 600))
    rank = dist.get_rank()
    for name in sys.argv[1:]:
        globals()[name]()
    print(f"rank {rank} finished\n", end="")
