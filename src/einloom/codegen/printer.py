"""Prints functions of the loop IR as LLVM IR. Text is some sixty times faster to build than llvmlite's objects."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count

from einloom.codegen.instructions import BINARY, INTRINSICS, constant, mangled, scalar_type, spelling, vector_of
from einloom.compiler.target import Target
from einloom.ir.dtype import DType, bool_, float16, float32, int32, int64
from einloom.ir.loops import POINTER, Block, Builder, Loop, Repeat, Value, When


def type_of(value: Value) -> str:
    return vector_of(scalar_type(value.dtype), value.lanes)


class Printer:
    convention = ""

    def __init__(self, target: Target, defined: Sequence[str]) -> None:
        self.target, self.defined = target, defined
        self.lines: list[str] = []
        self.globals: dict[str, None] = {}
        self.names: dict[Value, str] = {}
        self.numbers = count()
        self.label = "entry"

    def name(self, value: Value) -> str:
        if value.op == "const":
            return constant(value.detail, value.dtype, value.lanes)
        if value.op == "symbol":
            if value.detail not in self.defined:
                self.globals[f"@{value.detail} = external global i8"] = None
            return f"@{value.detail}"
        if value.op == "table" and value not in self.names:
            numbers, dtype = value.detail
            name = self.names[value] = f"@table{next(self.numbers)}"
            items = constant(numbers, dtype, len(numbers))[1:-1]
            self.globals[f"{name} = private constant [{len(numbers)} x {scalar_type(dtype)}] [{items}]"] = None
        return self.names[value]

    def typed(self, value: Value) -> str:
        return f"{type_of(value)} {self.name(value)}"

    def emit(self, instruction: str) -> str:
        name = f"%v{next(self.numbers)}"
        self.lines.append(f"  {name} = {instruction}")
        return name

    def call(self, result: str, function: str, *arguments: tuple[str, str]) -> str:
        if function not in self.defined:
            self.globals[f"declare {result} @{function}({', '.join(kind for kind, _ in arguments)})"] = None
        text = f"call {result} @{function}({', '.join(map(' '.join, arguments))})"
        if result != "void":
            return self.emit(text)
        self.lines.append(f"  {text}")
        return ""

    def pair(self, value: Value) -> tuple[str, str]:
        return type_of(value), self.name(value)

    def start(self, label: str) -> None:
        self.label = label
        self.lines.append(f"{label}:")

    def alignment(self, value: Value) -> int:
        return value.dtype.itemsize

    def module(self, attributes: str) -> str:
        ending = f"attributes #0 = {{ nounwind {attributes} }}"
        return "\n".join([f'target triple = "{self.target.triple}"', *self.lines, *self.globals, ending, ""])

    def function(self, builder: Builder) -> None:
        self.names.update({value: f"%a{place}" for place, value in enumerate(builder.parameters)})
        result = type_of(builder.result) if builder.result else "void"
        parameters = ", ".join(map(self.typed, builder.parameters))
        self.lines.append(f"define {self.convention}{result} @{builder.name}({parameters}) #0 {{")
        self.start("entry")
        for cell in builder.cells:
            dtype, lanes = cell.detail
            self.names[cell] = self.emit(f"alloca {vector_of(scalar_type(dtype), lanes)}")
        self.block(builder.body)
        self.lines += [f"  ret {self.typed(builder.result) if builder.result else 'void'}", "}"]

    def block(self, block: Block) -> None:
        for statement in block.statements:
            if isinstance(statement, Value):
                self.names[statement] = self.instruction(statement)
            elif isinstance(statement, Loop):
                self.loop(statement)
            elif isinstance(statement, Repeat):
                self.repeat(statement)
            else:
                self.when(statement)

    def loop(self, loop: Loop) -> None:
        tag, start, stop, before = f"loop{next(self.numbers)}", self.name(loop.start), self.name(loop.stop), self.label
        self.lines.append(f"  br i1 {self.emit(f'icmp slt i64 {start}, {stop}')}, label %{tag}, label %{tag}.end")
        self.start(tag)
        self.names[loop.counter] = counter = self.emit(f"phi i64 [{start}, %{before}], [%{tag}.next, %{tag}.latch]")
        self.block(loop.body)
        self.lines += [
            f"  br label %{tag}.latch",
            f"{tag}.latch:",
            f"  %{tag}.next = add nsw i64 {counter}, {loop.step}",
        ]
        again = self.emit(f"icmp {'ne' if loop.step == 1 else 'slt'} i64 %{tag}.next, {stop}")
        self.lines.append(f"  br i1 {again}, label %{tag}, label %{tag}.end")
        self.start(f"{tag}.end")
        self.names[loop.end] = self.emit(f"phi i64 [{start}, %{before}], [%{tag}.next, %{tag}.latch]")

    def repeat(self, repeat: Repeat) -> None:
        tag = f"repeat{next(self.numbers)}"
        self.lines.append(f"  br label %{tag}")
        self.start(tag)
        self.block(repeat.body)
        again = self.name(repeat.again) if repeat.again else "true"
        self.lines.append(f"  br i1 {again}, label %{tag}, label %{tag}.end")
        self.start(f"{tag}.end")

    def when(self, when: When) -> None:
        if when.test.op == "const" and when.test.detail:
            self.block(when.body)
            return
        tag = f"when{next(self.numbers)}"
        self.lines.append(f"  br i1 {self.name(when.test)}, label %{tag}, label %{tag}.end")
        self.start(tag)
        self.block(when.body)
        self.lines.append(f"  br label %{tag}.end")
        self.start(f"{tag}.end")

    def instruction(self, value: Value) -> str:
        op, operands = value.op, value.operands
        dtype = operands[-1].dtype if operands else value.dtype
        if dtype.is_integer and op in ("quotient", "fmod"):
            return self.divide(value)
        if instruction := spelling(BINARY, op, dtype):
            instruction = "or" if dtype is bool_ and op == "add" else instruction
            return self.emit(f"{instruction} {self.typed(operands[0])}, {self.name(operands[1])}")
        if intrinsic := spelling(INTRINSICS, op, dtype):
            suffix = mangled(scalar_type(dtype), value.lanes)
            return self.call(type_of(value), f"llvm.{intrinsic}.{suffix}", *map(self.pair, operands))
        return getattr(self, f"op_{op}")(value, *operands)

    def select(self, test: str, value: Value, chosen: str, otherwise: str) -> str:
        kind = type_of(value)
        return self.emit(f"select {vector_of('i1', value.lanes)} {test}, {kind} {chosen}, {kind} {otherwise}")

    def divide(self, value: Value) -> str:
        """Division by 0, and of the lowest integer by -1, would trap: both divide by 1 instead."""
        (a, b), dtype, lanes = value.operands, value.dtype, value.lanes
        divisor = self.name(b)
        if b.op != "const" or b.detail in (0, -1):
            traps = self.emit(f"icmp eq {self.typed(b)}, {constant(0, dtype, lanes)}")
            if dtype.is_signed:
                lowest = self.emit(f"icmp eq {self.typed(a)}, {constant(dtype.lowest, dtype, lanes)}")
                minus_one = self.emit(f"icmp eq {self.typed(b)}, {constant(-1, dtype, lanes)}")
                overflows = self.emit(f"and {vector_of('i1', lanes)} {lowest}, {minus_one}")
                traps = self.emit(f"or {vector_of('i1', lanes)} {traps}, {overflows}")
            divisor = self.select(traps, value, constant(1, dtype, lanes), divisor)
        return self.emit(f"{spelling(BINARY, value.op, dtype)} {self.typed(a)}, {divisor}")

    def op_maximum(self, value: Value, a: Value, b: Value, beats: str = "ogt") -> str:
        wins = self.emit(f"fcmp {beats} {self.typed(b)}, {self.name(a)}")
        best = self.select(wins, value, self.name(b), self.name(a))
        return self.select(self.emit(f"fcmp uno {self.typed(b)}, {self.name(b)}"), value, self.name(b), best)

    def op_minimum(self, value: Value, a: Value, b: Value) -> str:
        return self.op_maximum(value, a, b, "olt")

    def op_neg(self, value: Value, x: Value) -> str:
        if x.dtype.is_floating_point:
            return self.emit(f"fneg {self.typed(x)}")
        return self.emit(f"sub {type_of(x)} zeroinitializer, {self.name(x)}")

    def op_abs(self, value: Value, x: Value) -> str:
        if not x.dtype.is_signed:
            return self.name(x)
        return self.call(
            type_of(x), f"llvm.abs.{mangled(scalar_type(x.dtype), x.lanes)}", self.pair(x), ("i1", "false")
        )

    def op_not(self, value: Value, x: Value) -> str:
        return self.emit(f"xor {self.typed(x)}, {constant(-1, x.dtype, x.lanes)}")

    def op_where(self, value: Value, test: Value, chosen: Value, otherwise: Value) -> str:
        return self.select(self.name(test), value, self.name(chosen), self.name(otherwise))

    def op_scale(self, value: Value, x: Value, exponent: Value) -> str:
        name = f"llvm.x86.avx512.mask.scalef.{'ps' if x.dtype is float32 else 'pd'}.512"
        all_lanes, current_rounding = (f"i{x.lanes}", "-1"), ("i32", "4")
        return self.call(type_of(x), name, self.pair(x), self.pair(exponent), self.pair(x), all_lanes, current_rounding)

    def op_cast(self, value: Value, x: Value) -> str:
        source, to, lanes, kind = x.dtype, value.dtype, value.lanes, type_of(value)
        half = vector_of("half", lanes)
        if source is float16:
            return self.emit(f"fpext {half} {self.emit(f'bitcast {self.typed(x)} to {half}')} to {kind}")
        if to is float16:
            return self.emit(f"bitcast {half} {self.emit(f'fptrunc {self.typed(x)} to {half}')} to {kind}")
        if to is bool_:
            return self.emit(f"{spelling(BINARY, 'ne', source)} {self.typed(x)}, zeroinitializer")
        if POINTER in (source, to):
            return self.emit(f"{'inttoptr' if to is POINTER else 'ptrtoint'} {self.typed(x)} to {kind}")
        if source.is_floating_point and to.is_floating_point:
            return self.emit(f"{'fpext' if to.bits > source.bits else 'fptrunc'} {self.typed(x)} to {kind}")
        if to.is_floating_point:
            return self.emit(f"{'sitofp' if source.is_signed else 'uitofp'} {self.typed(x)} to {kind}")
        if source.is_floating_point:
            # Narrow types wrap by way of a wide one. Out of range, `freeze` settles on some value.
            wide: DType = to if to is int32 or to.bits == 64 else int64
            wide_kind = vector_of(scalar_type(wide), lanes)
            whole = self.emit(f"{'fptosi' if wide.is_signed else 'fptoui'} {self.typed(x)} to {wide_kind}")
            whole = self.emit(f"freeze {wide_kind} {whole}")
            return whole if wide is to else self.emit(f"trunc {wide_kind} {whole} to {kind}")
        if source is bool_ or to.bits > source.bits:
            return self.emit(f"{'sext' if source.is_signed else 'zext'} {self.typed(x)} to {kind}")
        return self.name(x) if to.bits == source.bits else self.emit(f"trunc {self.typed(x)} to {kind}")

    def op_bitcast(self, value: Value, x: Value) -> str:
        return self.emit(f"bitcast {self.typed(x)} to {type_of(value)}")

    def op_splat(self, value: Value, x: Value) -> str:
        kind = type_of(value)
        first = self.emit(f"insertelement {kind} poison, {self.typed(x)}, i32 0")
        return self.emit(f"shufflevector {kind} {first}, {kind} poison, <{value.lanes} x i32> zeroinitializer")

    def op_vector(self, value: Value, *lanes: Value) -> str:
        vector = "poison"
        for place, lane in enumerate(lanes):
            vector = self.emit(f"insertelement {type_of(value)} {vector}, {self.typed(lane)}, i32 {place}")
        return vector

    def op_shuffle(self, value: Value, a: Value, b: Value) -> str:
        if value.lanes == 1:
            return self.emit(f"extractelement {self.typed(a)}, i32 {value.detail[0]}")
        picks = constant(value.detail, int32, value.lanes)
        return self.emit(f"shufflevector {self.typed(a)}, {self.typed(b)}, <{value.lanes} x i32> {picks}")

    def op_lane_bits(self, value: Value, x: Value) -> str:
        return self.emit(f"zext i{x.lanes} {self.emit(f'bitcast {self.typed(x)} to i{x.lanes}')} to i64")

    def op_trailing_zeros(self, value: Value, x: Value) -> str:
        return self.call("i64", "llvm.cttz.i64", self.pair(x), ("i1", "false"))

    def op_offset(self, value: Value, pointer: Value, count: Value) -> str:
        element = f"[{value.detail.itemsize} x i8]"
        return self.emit(f"getelementptr {element}, {self.typed(pointer)}, {self.typed(count)}")

    def op_get(self, value: Value, cell: Value) -> str:
        return self.emit(f"load {type_of(value)}, {self.typed(cell)}")

    def op_set(self, value: Value, cell: Value, new: Value) -> str:
        self.lines.append(f"  store {self.typed(new)}, {self.typed(cell)}")
        return ""

    def masked(self, kind: str, address: Value, element: Value, mask: Value | None) -> tuple[str, ...]:
        """The name of a masked access, and its pointer and mask arguments."""
        scalar, lanes = "i8" if element.dtype is bool_ else scalar_type(element.dtype), element.lanes
        name = f"llvm.masked.{kind}.{mangled(scalar, lanes)}.{mangled('ptr', address.lanes)}"
        pointer = f"align {element.dtype.itemsize} {self.name(address)}"
        return name, pointer, self.name(mask) if mask else constant(True, bool_, lanes)

    def op_load(self, value: Value, address: Value, mask: Value | None = None) -> str:
        kind = vector_of("i8", value.lanes) if value.dtype is bool_ else type_of(value)
        if mask is None and address.lanes == 1:
            loaded = self.emit(f"load {kind}, {self.typed(address)}, align {self.alignment(value)}")
        else:
            name, pointer, active = self.masked("load" if address.lanes == 1 else "gather", address, value, mask)
            lanes = (vector_of("i1", value.lanes), active)
            loaded = self.call(kind, name, (type_of(address), pointer), lanes, (kind, "zeroinitializer"))
        return self.emit(f"icmp ne {kind} {loaded}, zeroinitializer") if value.dtype is bool_ else loaded

    op_fetch = op_load

    def op_store(self, value: Value, address: Value, new: Value, mask: Value | None = None) -> str:
        stored = self.pair(new)
        if new.dtype is bool_:
            kind = vector_of("i8", new.lanes)
            stored = kind, self.emit(f"zext {self.typed(new)} to {kind}")
        if mask is None and address.lanes == 1:
            self.lines.append(f"  store {' '.join(stored)}, {self.typed(address)}, align {self.alignment(new)}")
            return ""
        name, pointer, active = self.masked("store" if address.lanes == 1 else "scatter", address, new, mask)
        return self.call("void", name, stored, (type_of(address), pointer), (vector_of("i1", new.lanes), active))

    def op_call(self, value: Value, *arguments: Value) -> str:
        """Calls the function that `detail` names, or else the first operand. No lanes means no result."""
        result = type_of(value) if value.lanes else "void"
        if value.detail:
            return self.call(result, value.detail, *map(self.pair, arguments))
        self.lines.append(f"  call void {self.name(arguments[0])}({', '.join(map(self.typed, arguments[1:]))})")
        return ""

    def op_prefetch(self, value: Value, address: Value) -> str:
        return self.call("void", "llvm.prefetch.p0", self.pair(address), ("i32", "0"), ("i32", "3"), ("i32", "1"))

    def op_stack(self, value: Value, size: Value) -> str:
        return self.emit(f"alloca i8, {self.typed(size)}, align 64")

    def op_atomic(self, value: Value, address: Value, *operands: Value) -> str:
        """Reads, exchanges, adds to or compares and swaps a word, and gives what it held."""
        if value.detail == "read":
            return self.emit(f"load atomic i64, {self.typed(address)} acquire, align 8")
        arguments = ", ".join(map(self.typed, (address, *operands)))
        if value.detail == "swap_if":
            return self.emit(f"extractvalue {{i64, i1}} {self.emit(f'cmpxchg {arguments} seq_cst seq_cst')}, 0")
        return self.emit(f"atomicrmw {value.detail} {arguments} seq_cst")

    def op_relax(self, value: Value) -> str:
        if self.target.is_x86:
            return self.call("void", "llvm.x86.sse2.pause")
        return self.call("void", "llvm.aarch64.hint", ("i32", "1"))


def print_module(functions: Sequence[Builder], target: Target) -> str:
    printer = Printer(target, [function.name for function in functions])
    for function in functions:
        printer.function(function)
    width = 8 * target.vector_bytes
    return printer.module(f'"min-legal-vector-width"="{width}" "prefer-vector-width"="{width}"')
