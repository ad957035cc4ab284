"""Runs a program in einloom, with every buffer against a guard page, and compares it with the reference."""

import functools
import types

import numpy as np

import einloom as el
from fuzz.guard import POISON, Fence
from fuzz.reference import Reference, as_array, dtype_name

MARGIN = 16  # how many times the expected rounding error is still right


class Mismatch(AssertionError):
    pass


@functools.cache
def _fence():
    return Fence()


def expected(program):
    reference = Reference()
    for name, each in program.inputs.items():
        reference.put(name, each.values)
    reference.run(program.reference)
    return reference


def compare(name, found, reference, error):
    """Raises unless `found` has the reference's dtype, shape and values. With no `error`, they must be exact."""
    plain, wanted = reference.plain[name], as_array(reference.wide[name])
    if (dtype_name(found), found.shape) != (dtype_name(plain), plain.shape):
        raise Mismatch(f"{name} is {found.dtype.name}{list(found.shape)}, not {dtype_name(plain)}{list(plain.shape)}")
    values = found.numpy().astype(wanted.dtype)
    right = abs(values - wanted) <= MARGIN * reference.error(name, error) if error else values == wanted
    if not right.all():
        place = tuple(np.argwhere(~right)[0].tolist())
        raise Mismatch(
            f"{name} differs in {(~right).sum()} of {right.size} places; at {place} it is {values[place]}, "
            f"not {wanted[place]}"
        )


def _reusing_jit():
    """`einloom`, with a `jit` that serves the second run of a program from what the first one compiled."""
    library, compiled = types.ModuleType("einloom"), {}
    vars(library).update(vars(el), jit=lambda function: compiled.setdefault(function.__code__, el.jit(function)))
    return library


def check(program, reference):
    """Runs it cold with its buffers ending at guard pages, and then warm with them starting there."""
    fence, code = _fence(), compile(program.source, "<program>", "exec")
    scope = {"el": _reusing_jit(), "F": el.nn.functional}
    for fence.at_start in (False, True):
        placed = {name: each.placed(fence.array) for name, each in program.inputs.items()}
        scope.update({name: el.asarray(array) for name, (array, _) in placed.items()})
        exec(code, scope)
        for name in program.observed:
            compare(name, scope[name], reference, program.errors[name])
        for name, (array, memory) in placed.items():
            array[..., None].view(np.uint8)[...] = POISON
            if memory.tobytes().strip(bytes([POISON])):
                raise Mismatch(f"memory between the elements of {name} was written")
