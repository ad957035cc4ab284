"""`Module`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from reprlib import recursive_repr
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from einloom.core import opened, tree
from einloom.core.convert import operand
from einloom.core.layout import MemoryFormat
from einloom.core.state import Parameterised
from einloom.core.tensor import Tensor, TraceError, active, become
from einloom.ir.dtype import DType, as_dtype, bfloat16, float16, float32, float64
from einloom.nn.parameter import Buffer, Parameter, declaration_of, redeclare
from einloom.ops.cast import to

_Named = Iterator[tuple[str, Tensor]]
_switching: ContextVar[tuple[int, ...]] = ContextVar("einloom modules in train()", default=())
_RANK_OF_FORMAT = {MemoryFormat.channels_last: 4, MemoryFormat.channels_last_3d: 5}


class IncompatibleKeys(NamedTuple):
    """The names that only the module has, and those that only the state has."""

    missing_keys: list[str]
    unexpected_keys: list[str]


@dataclass
class HookHandle:
    """Takes a hook off its module, on `remove()` or at the end of a `with` block."""

    module: Module
    attribute: str
    hook: Callable[..., Any]

    def remove(self) -> None:
        others = tuple(each for each in getattr(self.module, self.attribute) if each is not self.hook)
        setattr(self.module, self.attribute, others)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.remove()


def _untraced(what: str) -> None:
    if active.get():
        raise TraceError(f"{what} gives parameters other memory, which a traced function cannot do; call it beforehand")


class Module(Parameterised):
    """A network or a layer. Subclasses set parameters and modules as attributes, and define `forward`."""

    training = True
    _buffer_names: tuple[str, ...] = ()
    _unsaved: tuple[str, ...] = ()
    _hooks_before: tuple[Callable[..., Any], ...] = ()
    _hooks_after: tuple[Callable[..., Any], ...] = ()
    _optional: ClassVar[tuple[str, ...]] = ()  # what a loaded state need not have

    def __init__(self) -> None:
        self.training = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What a call computes. Call the module itself, so that its hooks run."""
        raise NotImplementedError(f"{type(self).__name__} defines no forward method")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for hook in self._hooks_before:
            if (changed := hook(self, args)) is not None:
                args = changed if isinstance(changed, tuple) else (changed,)
        result = self.forward(*args, **kwargs)
        for hook in self._hooks_after:
            if (changed := hook(self, args, result)) is not None:
                result = changed
        return result

    def __getattr__(self, name: str) -> Any:
        """A weight that `nn.utils.parametrizations` has replaced is computed at each read."""
        computed = getattr(vars(self).get("parametrizations"), "__dict__", {}).get(name)
        if not isinstance(computed, Module):
            return object.__getattribute__(self, name)  # raises the original error, which may be a property's own
        return computed()

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(vars(self).get(name), Parameter) and not isinstance(value, Parameter | None):
            raise TypeError(
                f"{name!r} is a parameter, and a {type(value).__name__} in its place would not be trained. Wrap it in "
                f"nn.Parameter, or write `{name}.copy_(value)`"
            )
        if isinstance(value, Buffer):
            self.register_buffer(name, value.detach(), value.persistent)
        else:
            object.__setattr__(self, name, value)

    def _register(self, name: str, value: Any, kind: type) -> None:
        if not isinstance(value, kind | None):
            raise TypeError(f"{name!r} must be a {kind.__name__} or None, not {type(value).__name__}")
        if not isinstance(name, str) or not name or "." in name or hasattr(type(self), name):
            raise KeyError(f"{name!r} cannot name a member: it must be a string without dots, and no method's name")
        setattr(self, name, value)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Adds a parameter, as assigning it to an attribute does."""
        self._register(name, param, Parameter)

    def add_module(self, name: str, module: Module | None) -> None:
        """Adds a child, as assigning it to an attribute does."""
        self._register(name, module, Module)

    register_module = add_module

    def register_buffer(self, name: str, tensor: Any, persistent: bool = True) -> None:
        """Adds state that is not trained. If it is `persistent`, it is saved with the module."""
        self._register(name, None if tensor is None else operand(tensor), Tensor)
        self._buffer_names = tuple(dict.fromkeys([*self._buffer_names, name]))
        if not persistent or self._unsaved:
            self._unsaved = (*(each for each in self._unsaved if each != name), *[name] * (not persistent))

    def _hooked(self, attribute: str, hook: Callable[..., Any], prepend: bool) -> HookHandle:
        own, others = partial(hook), getattr(self, attribute)  # an object of its own, as a hook may be added twice
        setattr(self, attribute, (own, *others) if prepend else (*others, own))
        return HookHandle(self, attribute, own)

    def register_forward_pre_hook(self, hook: Callable[..., Any], *, prepend: bool = False) -> HookHandle:
        """Calls `hook(module, args)` before `forward`. What it returns, unless None, replaces the arguments."""
        return self._hooked("_hooks_before", hook, prepend)

    def register_forward_hook(self, hook: Callable[..., Any], *, prepend: bool = False) -> HookHandle:
        """Calls `hook(module, args, result)` after `forward`. What it returns, unless None, replaces the result."""
        return self._hooked("_hooks_after", hook, prepend)

    def _members(self, kind: type) -> list[tuple[str, Any]]:
        """The attributes of a kind, also from inside lists, tuples and dicts."""
        members = []

        def search(name: str, value: Any) -> None:
            if isinstance(value, kind):
                members.append((name, value))
            elif found := tree.branches(value):
                for key, child in zip(found[0] or range(len(found[1])), found[1]):
                    search(f"{name}.{key}", child)

        for name, value in vars(self).items():
            search(name, value)
        return members

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """The modules directly under this one, each once, with their names."""
        first: dict[int, tuple[str, Module]] = {}
        for name, child in self._members(Module):
            first.setdefault(id(child), (name, child))
        return iter(first.values())

    def named_modules(self, prefix: str = "", remove_duplicate: bool = True) -> Iterator[tuple[str, Module]]:
        """This module and all under it, with their dotted names."""
        seen: set[int] = set()

        def visit(name: str, module: Module, ancestors: tuple[int, ...]) -> Iterator[tuple[str, Module]]:
            if id(module) not in (seen if remove_duplicate else ancestors):
                seen.add(id(module))
                yield name, module
                for key, child in module._members(Module):
                    yield from visit(f"{name}.{key}" if name else key, child, (*ancestors, id(module)))

        return visit(prefix, self, ())

    def children(self) -> Iterator[Module]:
        """The modules directly under this one, each once."""
        return (child for _, child in self.named_children())

    def modules(self) -> Iterator[Module]:
        """This module and all under it, each once."""
        return (module for _, module in self.named_modules())

    def _named(self, own: Callable[[Module], Any], prefix: str, recurse: bool, remove_duplicate: bool) -> _Named:
        seen = set()
        for path, module in self.named_modules(prefix, remove_duplicate) if recurse else [(prefix, self)]:
            for name, value in own(module):
                if value is not None and not (remove_duplicate and id(value) in seen):
                    seen.add(id(value))
                    yield f"{path}.{name}" if path else name, value

    def _own_buffers(self) -> list[tuple[str, Any]]:
        return [(name, vars(self).get(name)) for name in self._buffer_names]

    def named_parameters(self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True) -> _Named:
        """Every parameter under its dotted name. One that is shared appears once."""
        return self._named(lambda module: module._members(Parameter), prefix, recurse, remove_duplicate)

    def parameters(self, recurse: bool = True) -> Iterator[Tensor]:
        """Every parameter, once."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True) -> _Named:
        """Every buffer under its dotted name."""
        return self._named(Module._own_buffers, prefix, recurse, remove_duplicate)

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """Every buffer, once."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def _find(self, what: str, target: str, among: Iterator[tuple[str, Any]]) -> Any:
        for name, value in among:
            if name == target:
                return value
        raise AttributeError(f"{type(self).__name__} has no {what} {target!r}")

    def get_submodule(self, target: str) -> Module:
        """The module under a dotted name."""
        return self._find("submodule", target, self.named_modules(remove_duplicate=False))

    def get_parameter(self, target: str) -> Parameter:
        """The parameter under a dotted name."""
        return self._find("parameter", target, self.named_parameters(remove_duplicate=False))

    def get_buffer(self, target: str) -> Tensor:
        """The buffer under a dotted name."""
        return self._find("buffer", target, self.named_buffers(remove_duplicate=False))

    def _state(self, prefix: str = "") -> dict[str, Tensor]:
        def own(module: Module) -> list[tuple[str, Any]]:
            saved = [pair for pair in module._own_buffers() if pair[0] not in module._unsaved]
            return module._members(Parameter) + saved

        return {prefix + name: value for name, value in self._named(own, "", True, False)}

    def state_dict(self, *, prefix: str = "", keep_vars: bool = False) -> dict[str, Tensor]:
        """The parameters and persistent buffers by name: views of them, or with `keep_vars` the very tensors."""
        state = self._state(prefix)
        for name, value in state.items():
            if opened.is_open(value):
                raise ValueError(f"the parameter {name!r} has no shape yet: call the module once before saving it")
        return state if keep_vars else {name: value.detach() for name, value in state.items()}

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> IncompatibleKeys:
        """Copies values in by name. If any does not fit, nothing is changed.

        With `assign`, the parameters take the given tensors' memory, dtype and device instead.
        """
        if assign:
            _untraced("`assign=True`")
        own = self._state()
        optional = dict(self._named(lambda module: [(name, name) for name in module._optional], "", True, False))
        missing = [name for name in own if name not in state_dict and name not in optional]
        unexpected = [name for name in state_dict if name not in own]
        if strict and (missing or unexpected):
            raise KeyError(f"the state does not match the module: missing {missing}, unexpected {unexpected}")
        given = {name: operand(value) for name, value in state_dict.items() if name in own}
        for name, value in given.items():
            declaration = declaration_of(own[name])
            if not (declaration.fits(value.shape) if declaration else own[name].shape == value.shape):
                shape = (declaration or own[name]).shape
                raise ValueError(f"{name!r} has shape {shape} in the module, but {value.shape} in the state")
        for name, value in given.items():
            if assign:
                become(own[name], value)
            elif declaration := declaration_of(own[name]):
                become(own[name], to(value, dtype=declaration.dtype, device=declaration.device, copy=True).contiguous())
            else:
                own[name].copy_(value)
        return IncompatibleKeys(missing, unexpected)

    def apply(self, fn: Callable[[Module], Any]) -> Self:
        """Calls `fn` on every module, children first."""
        seen = set()

        def visit(module: Module) -> None:
            if id(module) not in seen:
                seen.add(id(module))
                for child in module.children():
                    visit(child)
                fn(module)

        visit(self)
        return self

    def to(
        self,
        *targets: Any,
        dtype: Any = None,
        device: Any = None,
        non_blocking: bool = False,
        memory_format: MemoryFormat | None = None,
    ) -> Self:
        """Moves the parameters and buffers to a device, and converts the floating-point ones, in place."""
        _untraced("`to`")
        for target in targets:
            if isinstance(target, Tensor):
                dtype, device = target.dtype, target.device
            elif isinstance(target, DType | np.dtype | type):
                dtype = target
            elif not isinstance(target, bool):
                device = target
        if dtype is not None and not as_dtype(dtype).is_floating_point:
            raise TypeError(f"a module converts only to a floating-point dtype, not {as_dtype(dtype).name}")

        def moved(tensor: Tensor) -> Tensor:
            now = declaration_of(tensor) or tensor
            kind = as_dtype(dtype) if dtype is not None and now.dtype.is_floating_point else now.dtype
            if now is not tensor:
                redeclare(tensor, dtype=kind, device=now.device if device is None else device)
                return tensor
            fits = memory_format and _RANK_OF_FORMAT.get(memory_format, tensor.ndim) == tensor.ndim
            return to(tensor, dtype=kind, device=device, memory_format=memory_format if fits else None)

        for parameter in self.parameters():
            become(parameter, moved(parameter))
        buffers = {buffer: moved(buffer) for buffer in self.buffers()}
        for module in self.modules():
            vars(module).update({name: buffers[old] for name, old in module._own_buffers() if old is not None})
        return self

    def cpu(self) -> Self:
        """Moves the parameters and buffers to the CPU."""
        return self.to("cpu")

    def cuda(self, device: Any = None) -> Self:
        """Moves the parameters and buffers to a GPU."""
        return self.to("cuda" if device is None else device)

    def half(self) -> Self:
        """Converts the floating-point parameters and buffers to float16."""
        return self.to(float16)

    def bfloat16(self) -> Self:
        """Converts the floating-point parameters and buffers to bfloat16."""
        return self.to(bfloat16)

    def float(self) -> Self:
        """Converts the floating-point parameters and buffers to float32."""
        return self.to(float32)

    def double(self) -> Self:
        """Converts the floating-point parameters and buffers to float64."""
        return self.to(float64)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freezes or thaws every parameter. A frozen one has no entry in the module's gradient."""
        for _, parameter in self.named_parameters():
            parameter.requires_grad = requires_grad  # type: ignore[attr-defined]
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Does nothing, since gradients are values and never accumulate."""

    def train(self, mode: bool = True) -> Self:
        """Puts this module and all under it in training mode, or takes them out of it."""
        if not isinstance(mode, bool):
            raise ValueError(f"the training mode must be a bool, not {type(mode).__name__}")
        above = _switching.get()  # a child may refer back to its parent
        token = _switching.set((*above, id(self)))
        try:
            self.training = mode
            for child in self.children():
                if id(child) not in above and child is not self:
                    child.train(mode)  # a subclass may keep some of its layers in one mode
        finally:
            _switching.reset(token)
        return self

    def eval(self) -> Self:
        """Takes this module and all under it out of training mode."""
        return self.train(False)

    def extra_repr(self) -> str:
        """The settings that `repr` shows."""
        return ""

    @recursive_repr()
    def __repr__(self) -> str:
        lines = [f"\n({name}): {child!r}".replace("\n", "\n  ") for name, child in self._members(Module)]
        children = "".join(lines) + "\n" if lines else ""
        return f"{type(self).__name__}({self.extra_repr()}{children})"
