"""The random graphs of `random_programs.py`, on a GPU. Run it as `gpu_programs.py FIRST_SEED COUNT`."""

import sys

import numpy as np
from emulator import emulated
from interpreter import interpret
from random_programs import Program

import einloom as el
from einloom.core.offload import load_on_gpu
from einloom.runtime.device import as_device
from einloom.runtime.executable import Argument


def check(seed):
    """For one seed in four, the inputs start one element past an aligned address."""
    program, device = Program(seed), as_device("cuda")
    inputs, outputs, updates = list(program.inputs), program.outputs, program.updates
    expected = interpret([*outputs, *(updates.get(node, node) for node in inputs)], program.inputs)
    skip = int(seed % 4 == 0)
    tensors = [el.tensor(np.insert(each.ravel(), [0] * skip, 0)).cuda()[skip:] for each in program.inputs.values()]
    tensors += [el.tensor(np.full(node.size, 77, node.dtype.numpy)).cuda() for node in outputs]
    run = load_on_gpu(device, [device] * len(tensors), [Argument()] * len(inputs), inputs, outputs, updates, [])
    assert run([], *(each._array for each in tensors)) is None
    for found, wanted in zip(tensors[len(inputs) :] + tensors[: len(inputs)], expected):
        found = found.cpu().numpy().astype(np.float64)
        np.testing.assert_array_equal(found, wanted.astype(np.float64).ravel(), f"seed {seed}")


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    with emulated():
        for seed in range(first, first + count):
            print("seed", seed, flush=True)
            check(seed)
