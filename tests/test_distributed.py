"""Two ranks on this machine, under the `mpiexec` of the `mpich` wheel."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import einloom as el
import einloom.distributed as dist


def job(*names):
    ranks = [sys.executable, Path(__file__).with_name("distributed_ranks.py"), *names]
    command = [Path(sys.executable).with_name("mpiexec"), "-n", "2", *ranks]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=400)


def test_collectives_work_and_unequal_shards_match_one_process():
    result = job("collectives", "training", "accumulation")
    assert result.returncode == 0 and result.stdout.count("finished") == 2, result.stderr


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("raises", "this rank fails"),
        ("exits", "rank 1 is at the end of its program"),
        ("killed", ""),
        ("disagrees", "rank 0 is at all_reduce SUM (1,) of 1 float32, but rank 1 is at all_reduce SUM (2,)"),
        ("stalls", "rank 0 has waited 1 s for the others at barrier"),
    ],
)
def test_a_failing_rank_ends_the_job(name, message):
    result = job(name)
    assert result.returncode != 0 and message in result.stderr and "finished" not in result.stdout


def test_a_collective_needs_a_group():
    with pytest.raises(dist.DistError, match="init_process_group"):
        dist.all_reduce(el.ones(1))


@pytest.mark.parametrize("size", [0, 1, 7, 9])
def test_the_sampler_shares_out_as_in_pytorch(size):
    for drop_last in (False, True):
        for rank in range(3):
            arguments = range(size), 3, rank, False, 0, drop_last
            ours, theirs = dist.DistributedSampler(*arguments), torch.utils.data.DistributedSampler(*arguments)
            assert list(ours) == list(theirs) and len(ours) == len(theirs)
    shares = [dist.DistributedSampler(range(size), 3, rank, pad=False) for rank in range(3)]
    first = [index for share in shares for index in share]
    for share in shares:
        share.set_epoch(1)
    second = [index for share in shares for index in share]
    assert sorted(first) == sorted(second) == list(range(size)) and (first != second or size < 2)
