"""What the compiler knows about the machine that it compiles for."""

from dataclasses import dataclass

from einloom.ir.interned import Interned


@dataclass(eq=False)
class Target(Interned):
    """A CPU or GPU as LLVM names it. Cache sizes follow from the vector unit, so a target fixes every result's bits."""

    triple: str
    cpu: str
    features: str

    def __post_init__(self) -> None:
        enabled = {feature[1:] for feature in self.features.split(",") if feature.startswith("+")}
        self.is_x86 = self.triple.startswith("x86")
        self.is_gpu = self.triple.startswith("nvptx")
        self.vector_bytes = 64 if "avx512bw" in enabled else 32 if "avx2" in enabled else 16
        self.registers = 16 if self.is_x86 and self.vector_bytes < 64 else 32
        self.converts_float16 = not self.is_x86 or "f16c" in enabled
        self.level1 = 32 << 10
        self.level2 = 1 << 20 if self.vector_bytes == 64 else 512 << 10
