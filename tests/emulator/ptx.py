"""Runs a PTX kernel. Each register is an array with an element for each thread, and all threads that have reached
the same straight run of instructions take it together."""

import re

import numpy as np

from emulator.arithmetic import TYPES, U32, instruction
from emulator.memory import Fault, Shared

WARP = 32
BATCH = 64  # blocks that run at a time
DONE = 1 << 30
_REGISTERS = {"p": TYPES["pred"], "rs": TYPES["u16"], "r": U32, "rd": TYPES["u64"]}
_ATOMICS = {"add": np.add, "max": np.maximum, "or": np.bitwise_or}


def _viewed(bits, dtype):
    return bits.view(dtype) if bits.itemsize == dtype.itemsize else bits.astype(f"u{dtype.itemsize}").view(dtype)


class _Threads(dict):
    """The registers. `active` indexes the threads that run the present instruction, and `numbers` lists them."""

    def __init__(self, blocks, threads, params, memory, shared):
        self.count, self.params = len(blocks) * threads, params
        self.memories = {"global": memory, "shared": Shared(len(blocks), threads, shared)}
        self["%tid.x"], self["%ctaid.x"] = np.arange(self.count, dtype=U32) % threads, np.repeat(blocks, threads)
        self.select(np.arange(self.count))

    def __missing__(self, name):
        self[name] = np.full(self.count, 1, _REGISTERS[name.strip("%0123456789")])
        return self[name]

    def select(self, numbers):
        self.numbers, self.active = numbers, slice(None) if len(numbers) == self.count else numbers

    def put(self, name, value):
        if name.startswith("%"):
            register = self[name]
            register[self.active] = value if value.dtype.kind in "biu" else value.view(f"u{value.itemsize}")


class Kernel:
    def __init__(self, text, memory):
        text = re.sub(r"//.*", "", text)
        self.memory, self.symbols = memory, {"shared": 0}
        for kind, name, count, items in re.findall(r"\.global .*?\.(\w+) (\S+)\[(\d+)\] = \{(.*?)\};", text):
            table = np.zeros(int(count), TYPES[kind])
            table[: items.count(",") + 1] = [int(item) % (1 << 8 * table.itemsize) for item in items.split(",")]
            self.symbols[name] = memory.allocate(table.nbytes)
            memory.region(self.symbols[name], table.nbytes)[:] = table.view(np.uint8)
        head, _, body = text[text.index(".entry") :].partition("{")
        self.parameters, self.most_threads = head.count(".param"), int(re.search(r"\.maxntid (\d+)", head)[1])
        # A run is its instructions, and then a branch, a meeting of threads, or nothing.
        self.runs, self.labels = [[[], None]], {}
        for label, statement in re.findall(r"(\$\w+):|([@a-z.][^;]*);", body):
            guard, opcode, rest = re.match(r"(?:@(!?%p\d+)\s+)?(\S*)\s*(.*)", statement, re.DOTALL).groups()
            operands = [each.strip() for each in re.findall(r"\s*(\{.*?\}|[^,]+),?", rest, re.DOTALL)]
            name = opcode.partition(".")[0]
            if label or name in ("bar", "shfl"):
                self.runs.append([[], None])
                self.labels[label] = len(self.runs) - 1
            if name in ("bra", "ret", "bar", "shfl"):
                self.runs[-1][1] = name, guard, operands
                self.runs.append([[], None])
            elif name:
                assert guard is None, statement
                self.runs[-1][0].append(self.decoded(opcode, operands))
        self.meetings = np.array([bool(end) and end[0] in ("bar", "shfl") for _, end in self.runs] + [True])

    def source(self, operand, dtype):
        if operand.startswith("%"):
            return lambda threads: _viewed(threads[operand][threads.active], dtype)
        if operand.startswith("{"):
            names = re.findall(r"[%\w]+", operand)
            parts = [self.source(name, np.dtype(f"u{dtype.itemsize // len(names)}")) for name in names]
            return lambda threads: np.stack(np.broadcast_arrays(*(p(threads) for p in parts)), 1).view(dtype)[:, 0]
        number = self.symbols.get(operand)
        if number is None:
            number = int(operand[2:], 16) if operand[:2] in ("0f", "0d") else int(operand.rstrip("U"), 0)
        value = np.array([number != 0]) if dtype.kind == "b" else _viewed(np.array([number % (1 << 64)], "u8"), dtype)
        return lambda threads: value

    def address(self, operand):
        base, _, offset = operand[1:-1].partition("+")
        start, offset = self.source(base, TYPES["u64"]), np.uint64(int(offset or 0) % (1 << 64))
        return lambda threads: np.broadcast_to(start(threads) + offset, threads.numbers.shape)

    def decoded(self, opcode, operands):
        name, *suffixes = opcode.split(".")
        types, modes = [TYPES[each] for each in suffixes if each in TYPES], [e for e in suffixes if e not in TYPES]
        if name in ("ld", "st", "atom"):
            return self.access(name, modes, types[0], operands)
        function, dtypes = instruction(name, modes, types)
        target, *rest = operands
        sources = [self.source(each, dtypes[min(place, len(dtypes) - 1)]) for place, each in enumerate(rest)]
        if not target.startswith("{"):
            return lambda threads: threads.put(target, function(*[source(threads) for source in sources]))
        names = re.findall(r"[%\w]+", target)

        def unpack(threads):
            parts = np.ascontiguousarray(sources[0](threads)).view(f"u{types[0].itemsize // len(names)}")
            for place, each in enumerate(names):
                threads.put(each, parts[place :: len(names)])

        return unpack

    def access(self, name, modes, dtype, operands):
        if "param" in modes:
            number, offset = re.fullmatch(r"\[kernel_param_(\d+)(?:\+(\d+))?\]", operands[1]).groups()
            start, names = 8 * int(number) + int(offset or 0), re.findall(r"[%\w]+", operands[0])

            def read(threads):
                for place, each in enumerate(names):
                    threads.put(each, np.frombuffer(threads.params, dtype, 1, start + place * dtype.itemsize))

            return read
        (space,) = {"global", "shared"} & set(modes)
        address, data = self.address(operands[name != "st"]), re.findall(r"[-%\w]+", operands[name == "st"])
        values = [self.source(each, dtype) for each in (data if name == "st" else operands[2:])]

        def run(threads):
            memory = threads.memories[space]
            cells, places = memory.cells(threads.numbers, address(threads), dtype, len(data), name != "ld")
            given = [np.broadcast_to(value(threads), places.shape) for value in values]
            if name == "ld":
                for place, each in enumerate(data):
                    threads.put(each, cells[places + place])
            elif name == "st":
                for place, value in enumerate(given):
                    cells[places[::-1] + place] = value[::-1]
            elif "cas" in modes:
                old = np.empty(len(places), dtype)
                for number, place in enumerate(places):
                    old[number] = cells[place]
                    cells[place] = given[1][number] if old[number] == given[0][number] else old[number]
                threads.put(data[0], old)
            else:  # no kernel reads what these give
                (operation,) = _ATOMICS.keys() & modes
                _ATOMICS[operation].at(cells, places[::-1], given[0][::-1])

        return run

    def launch(self, blocks, threads, shared, params):
        with np.errstate(all="ignore"):
            for first in reversed(range(0, blocks, BATCH)):
                numbers = np.arange(first, min(first + BATCH, blocks), dtype=U32)
                self.run(_Threads(numbers, threads, params, self.memory, shared), threads)

    def run(self, threads, size):
        end = len(self.runs)
        places = np.zeros(threads.count, np.int64)
        while (here := np.where(self.meetings[places], DONE, places).min()) != DONE or places.min() < end:
            if here == DONE:
                self.meet(threads, places, size)
                continue
            threads.select(np.flatnonzero(places == here))
            instructions, last = self.runs[here]
            for each in instructions:
                each(threads)
            following = here + 1
            if last:
                name, guard, operands = last
                taken = threads[guard.lstrip("!")][threads.active] != guard.startswith("!") if guard else True
                following = np.where(taken, end if name == "ret" else self.labels[operands[0]], following)
            places[threads.active] = following

    def meet(self, threads, places, size):
        """Every thread that has not ended is waiting, so some whole blocks or warps must be waiting for each other."""
        for here in np.unique(places[places < len(self.runs)]):
            name, _, operands = self.runs[here][1]
            group = size if name == "bar" else WARP
            complete = (places == here).reshape(-1, group).all(1)
            if not complete.any():
                continue
            threads.select(np.flatnonzero(np.repeat(complete, group)))
            if name == "bar":
                threads.memories["shared"].barrier(complete)
            else:
                target, value, distance, *whole_warp = operands
                assert whole_warp == ["31", "-1"]
                values = np.broadcast_to(self.source(value, U32)(threads), threads.numbers.shape)
                threads.put(target, values[np.arange(len(values)) ^ int(distance)])
            places[threads.active] += 1
            return
        raise Fault("some threads wait at a barrier or a shuffle that the others never reach")
