"""Cuts a failing program down to the lines that it needs to fail."""

import re
from dataclasses import replace

from fuzz.check import expected


def _smaller(program):
    lines = program.lines
    for count in range(1, len(lines)):
        yield replace(program, lines=lines[:count])
    for place in reversed(range(len(lines))):
        end, indent = place + 1, re.match(" *", lines[place].text)[0] + " "
        while end < len(lines) and lines[end].text.startswith(indent):
            end += 1
        yield replace(program, lines=lines[:place] + lines[end:])
        defined, *operands = re.findall(r"\b[vxp]\d+", lines[place].text) or [None]
        for operand in operands * (f"{defined} = " in lines[place].text):  # later lines read an operand instead

            def renamed(text, defined=defined, operand=operand):
                return re.sub(rf"\b{defined}\b", operand, text)

            later = [line._replace(text=renamed(line.text), reference=renamed(line.reference)) for line in lines[end:]]
            yield replace(program, lines=lines[:place] + later)
    if program.returned or program.closed:
        yield replace(program, returned=set(), closed=set())
    if any(line.compiled for line in lines):
        yield replace(program, lines=[line._replace(compiled=False) for line in lines])
    for name, each in program.inputs.items():
        order, steps = sorted(each.order), [1] * len(each.steps)
        if (order, steps) != (each.order, each.steps):
            yield replace(program, inputs=program.inputs | {name: each._replace(order=order, steps=steps)})


def _is_valid(program):
    try:
        expected(program)
    except Exception:
        return False
    return True


def shrink(program, fails):
    """A program for which `fails` holds, and from which no single line can go."""
    while smaller := next((each for each in _smaller(program) if _is_valid(each) and fails(each)), None):
        program = smaller.tidied()
    return program
