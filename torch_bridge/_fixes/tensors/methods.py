"""Methods of `Tensor`, replaced for some tensors alone.

A wrapper would be another function to `__torch_function__` and to torch.compile. Here the class,
and every other tensor, still give torch's own method.
"""

import contextlib
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from torch_bridge._runtime import views
from torch_bridge._runtime.dispatcher import never_compile

_ABSENT = object()
_FRAMEWORK = {"torch", "torch_xla", "torch_bridge"}
# The functions by which a subclass or a mode passes a call on.
_FORWARDING = {"__torch_function__", "handle_torch_function"}


def replaced(
    applies: Callable[[Any], bool] = views.is_view,
    owner: type = torch.Tensor,
    /,
    **hooks: Callable[..., Any],
) -> contextlib.ExitStack:
    """Make each named method call `hook(stock, self, ...)` where it `applies`, until closed."""
    with contextlib.ExitStack() as undo:
        for name, hook in hooks.items():
            method = _Method(getattr(owner, name), hook, applies)
            undo.enter_context(attribute_set(name, method, owner))
        return undo.pop_all()


def setter_replaced(name: str, hook: Callable[..., None]) -> contextlib.ExitStack:
    """Make an assignment to the attribute call `hook(stock, self, value)`, until this is closed."""
    return attribute_set(name, _Attribute(getattr(torch.Tensor, name), hook))


def attribute_set(name: str, value: Any, owner: type = torch.Tensor) -> contextlib.ExitStack:
    """Give a class an attribute, until the result is closed."""
    before = vars(owner).get(name, _ABSENT)

    def restore() -> None:
        if vars(owner).get(name) is not value:  # another library has replaced it since
            return
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)

    setattr(owner, name, value)
    undo = contextlib.ExitStack()
    undo.callback(restore)
    return undo


def as_torchs_own(stock: Callable[..., Any], builder: Any, value: Any) -> Any:
    """A hook for torch.compile, which finds the method of a subclass with no call of `__get__`."""
    return stock(builder, value.stock if type(value) is _Method else value)


def is_replaced(name: str) -> bool:
    return isinstance(vars(torch.Tensor).get(name), _Method)


def is_called_by_torch() -> bool:
    """Whether the method whose hook asks was called by torch's own Python code, or by ours."""
    return _package_of(sys._getframe(3)) in _FRAMEWORK


def is_called_by_program(name: str) -> bool:
    """Whether the program itself called the op `name`, which is then no part of another op."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame and (_package_of(frame) == "torch_bridge" or frame.f_code.co_name in _FORWARDING):
        frame = frame.f_back
    if frame is None or _package_of(frame) in _FRAMEWORK:
        return False
    is_traced_graph = frame.f_code.co_filename.startswith("<eval_with_key>")
    return name in frame.f_code.co_names and not is_traced_graph


def _package_of(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


class _Method:
    def __init__(self, stock: Any, hook: Callable[..., Any], applies: Callable[..., bool]) -> None:
        @functools.wraps(stock)
        def method(*args: Any, **kwargs: Any) -> Any:
            return hook(stock, *args, **kwargs)

        never_compile(method)
        self.stock, self._method, self._applies = stock, method, applies

    def __get__(self, tensor: torch.Tensor | None, owner: type | None = None) -> Any:
        if tensor is not None and self._applies(tensor):
            return types.MethodType(self._method, tensor)
        return self.stock.__get__(tensor, owner)

    # By these, torch.compile tells whether a subclass has overridden the method.
    __class__ = types.MethodDescriptorType  # type: ignore[assignment]

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.stock

    def __hash__(self) -> int:
        return hash(self.stock)


class _Attribute(_Method):
    def __init__(self, stock: Any, hook: Callable[..., Any]) -> None:
        super().__init__(stock.__set__, hook, applies=lambda _: False)
        self.stock = stock

    def __set__(self, tensor: torch.Tensor, value: Any) -> None:
        self._method(tensor, value)

    def __delete__(self, tensor: torch.Tensor) -> None:
        self.stock.__delete__(tensor)


never_compile(_Method.__get__)
never_compile(_Attribute.__set__)
