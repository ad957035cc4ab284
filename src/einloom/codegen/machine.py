"""The targets, and LLVM's code generators for them. LLVM is imported on first use."""

from __future__ import annotations

import os
import re
from functools import cache
from typing import Any

from einloom.codegen.lock import locked
from einloom.compiler.target import Target

# The older CPUs that EINLOOM_CPU can name, with the features that schedules depend on.
_NAMED_CPUS = {"haswell": "+avx2,+fma,+f16c", "x86-64": ""}
# A GPU's driver compiles the PTX of any earlier architecture.
_ARCHITECTURES = (70, 75, 80, 86, 89, 90)


@cache
@locked
def llvm() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


def gpu_target(capability: tuple[int, int]) -> Target:
    """The target for a GPU of a compute capability."""
    fitting = [number for number in _ARCHITECTURES if divmod(number, 10) <= capability]
    if not fitting:
        raise ValueError(f"einloom needs a GPU of architecture sm_{_ARCHITECTURES[0]} or later")
    return Target("nvptx64-nvidia-cuda", f"sm_{fitting[-1]}", "+ptx78")


@locked
def named_target(name: str | None) -> Target:
    """This machine's CPU, the older one that `name` selects, or a GPU such as "cuda:sm_90"."""
    if gpu := re.fullmatch(r"cuda(?::sm_(\d+)(\d))?", name or ""):
        return gpu_target((int(gpu[1] or 9), int(gpu[2] or 0)))
    triple = llvm().get_process_triple()
    if not name or name == "native":
        return Target(triple, llvm().get_host_cpu_name(), llvm().get_host_cpu_features().flatten())
    if name not in _NAMED_CPUS or not triple.startswith("x86_64"):
        raise ValueError(
            f"unknown target {name!r}: use 'native', 'cuda:sm_90', or on x86-64 one of {list(_NAMED_CPUS)}"
        )
    return Target(triple, name, _NAMED_CPUS[name])


@cache
def host_target() -> Target:
    """The target that this process runs."""
    target = named_target(os.environ.get("EINLOOM_CPU"))
    if target.is_gpu:
        raise ValueError("EINLOOM_CPU must name a CPU")
    if target.vector_bytes > named_target(None).vector_bytes:
        raise RuntimeError(f"EINLOOM_CPU selects {target.cpu}, but this CPU lacks its instructions")
    return target


@cache
def _machine(target: Target) -> Any:
    if target.is_gpu:
        llvm().initialize_all_targets()
        llvm().initialize_all_asmprinters()
    backend = llvm().Target.from_triple(target.triple)
    return backend.create_target_machine(target.cpu, target.features, opt=2, reloc="pic", codemodel="small")


def _prepared(text: str, target: Target) -> Any:
    """The code is vectorised, unrolled and hoisted already; LLVM has only to put its variables in registers."""
    module = llvm().parse_assembly(text)
    module.data_layout = str(_machine(target).target_data)
    module.verify()
    passes = llvm().create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_dead_code_elimination_pass()
    passes.run(module, llvm().create_pass_builder(_machine(target), llvm().create_pipeline_tuning_options()))
    return module


@locked
def object_code(text: str, target: Target) -> bytes:
    return _machine(target).emit_object(_prepared(text, target))


@locked
def assembly(text: str, target: Target) -> str:
    return _machine(target).emit_assembly(_prepared(text, target))
