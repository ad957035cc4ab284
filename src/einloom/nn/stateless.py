"""The base of the layers that only call a function."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

from einloom.core.convert import is_array
from einloom.nn.module import Module


class Stateless(Module):
    """It takes the arguments of its function that follow the inputs, and keeps them as attributes.

    A `training` argument comes from the module's mode, and tensors are kept as buffers.
    """

    function: ClassVar[Callable[..., Any]]
    inputs: ClassVar[int] = 1
    order: ClassVar[str] = ""  # the layer's arguments, where PyTorch's differ from those of the function
    _options: ClassVar[inspect.Signature]
    _takes_mode: ClassVar[bool]

    def __init_subclass__(cls) -> None:
        if "function" in vars(cls):
            own = inspect.signature(cls.function).parameters
            names = cls.order.split() or [name for name in list(own)[cls.inputs :] if name != "training"]
            cls._options, cls._takes_mode = inspect.Signature([own[name] for name in names]), "training" in own
            if cls.__init__ is Stateless.__init__:
                cls.__init__ = _with_signature(cls._options)  # type: ignore[method-assign]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        try:
            bound = self._options.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{type(self).__name__}: {error}") from None
        bound.apply_defaults()
        for name, value in bound.arguments.items():
            (self.register_buffer if is_array(value) else self.__setattr__)(name, value)

    def forward(self, *inputs: Any, **named: Any) -> Any:
        options = {name: getattr(self, name) for name in self._options.parameters}
        mode = {"training": self.training} if self._takes_mode else {}
        return type(self).function(*inputs, **named, **options, **mode)

    def extra_repr(self) -> str:
        shown = (name for name in self._options.parameters if name not in self._buffer_names)
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in shown)


def _with_signature(options: inspect.Signature) -> Callable[..., None]:
    """`Stateless.__init__`, under the arguments that `help` and notebooks should show."""

    def __init__(self: Stateless, *args: Any, **kwargs: Any) -> None:
        Stateless.__init__(self, *args, **kwargs)

    own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    vars(__init__)["__signature__"] = inspect.Signature([own, *options.parameters.values()])
    return __init__
