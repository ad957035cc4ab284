"""Prints GPU kernels for LLVM's NVPTX target. The arithmetic is the CPU printer's; threads and memory are added."""

from __future__ import annotations

from einloom.codegen.printer import Printer, type_of
from einloom.compiler.plan import GridKernel
from einloom.ir.dtype import bfloat16, bool_, float16, float32
from einloom.ir.loops import Value

_WIDEST = 16


class _GpuPrinter(Printer):
    convention = "ptx_kernel "

    def name(self, value: Value) -> str:
        if value.op == "shared":
            self.globals[f"@shared = external addrspace(3) global [0 x i8], align {_WIDEST}"] = None
            return "addrspacecast (ptr addrspace(3) @shared to ptr)"
        return super().name(value)

    def alignment(self, value: Value) -> int:
        return min(value.dtype.itemsize * value.lanes, _WIDEST)

    def register(self, name: str) -> str:
        return self.emit(f"zext i32 {self.call('i32', f'llvm.nvvm.read.ptx.sreg.{name}.x')} to i64")

    def op_thread(self, value: Value) -> str:
        return self.register("tid")

    def op_block(self, value: Value) -> str:
        return self.register("ctaid")

    def op_barrier(self, value: Value) -> str:
        return self.call("void", "llvm.nvvm.barrier.cta.sync.aligned.all", ("i32", "0"))

    def op_exchange(self, value: Value, x: Value) -> str:
        """The value that the lane at this one's number, exclusive-or `detail`, holds. It moves 32 bits at a time."""
        count = x.dtype.bits // 32
        kind = f"<{count} x i32>"
        words, moved = self.emit(f"bitcast {self.typed(x)} to {kind}"), "poison"
        for place in range(count):
            arguments = "-1", self.emit(f"extractelement {kind} {words}, i32 {place}"), str(value.detail), "31"
            word = self.call("i32", "llvm.nvvm.shfl.sync.bfly.i32", *[("i32", each) for each in arguments])
            moved = self.emit(f"insertelement {kind} {moved}, i32 {word}, i32 {place}")
        return self.emit(f"bitcast {kind} {moved} to {type_of(x)}")

    def op_maximum(self, value: Value, a: Value, b: Value, beats: str = "ogt") -> str:
        if value.dtype is not float32 or self.target.cpu < "sm_80":
            return super().op_maximum(value, a, b, beats)
        name = "llvm.maximum.f32" if beats == "ogt" else "llvm.minimum.f32"  # one instruction, which keeps NaN
        return self.call("float", name, self.pair(a), self.pair(b))

    def op_atomic(self, value: Value, address: Value, *operands: Value) -> str:
        """Adds to a cell, or raises it to a maximum. It orders nothing else."""
        (x,), operation = operands, value.detail
        operand, operation = self.typed(x), f"f{operation}" if x.dtype.is_floating_point else operation
        if x.dtype is bool_:
            operand, operation = f"i8 {self.emit(f'zext {operand} to i8')}", "or"
        elif kind := {float16: "half", bfloat16: "bfloat"}.get(x.dtype):
            operand = f"{kind} {self.emit(f'bitcast {operand} to {kind}')}"
        return self.emit(f'atomicrmw {operation} {self.typed(address)}, {operand} syncscope("device") monotonic')


def print_kernel(kernel: GridKernel) -> str:
    printer = _GpuPrinter(kernel.target, [kernel.function.name])
    printer.function(kernel.function)
    return printer.module(f'convergent "nvvm.maxntid"="{kernel.threads}"')
