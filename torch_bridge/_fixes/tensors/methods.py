"""Methods of `Tensor`, replaced for XLA views alone.

A wrapper would be another function to `__torch_function__` and to torch.compile. Here the class,
and every ordinary CPU tensor, still give torch's own method.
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


def replaced(**hooks: Callable[..., Any]) -> contextlib.ExitStack:
    """Make each named method of an XLA view call `hook(stock, self, ...)`, until this is closed."""
    with contextlib.ExitStack() as undo:
        for name, hook in hooks.items():
            undo.enter_context(attribute_set(name, _OfViews(getattr(torch.Tensor, name), hook)))
        return undo.pop_all()


def attribute_set(name: str, value: Any) -> contextlib.ExitStack:
    """Give `torch.Tensor` an attribute, until the result is closed."""
    before = vars(torch.Tensor).get(name, _ABSENT)

    def restore() -> None:
        if vars(torch.Tensor).get(name) is not value:  # another library has replaced it since
            return
        if before is _ABSENT:
            delattr(torch.Tensor, name)
        else:
            setattr(torch.Tensor, name, before)

    setattr(torch.Tensor, name, value)
    undo = contextlib.ExitStack()
    undo.callback(restore)
    return undo


def as_torchs_own(stock: Callable[..., Any], builder: Any, value: Any) -> Any:
    """A hook for torch.compile, which finds the method of a subclass with no call of `__get__`."""
    return stock(builder, value.stock if type(value) is _OfViews else value)


def is_replaced(name: str) -> bool:
    return isinstance(vars(torch.Tensor).get(name), _OfViews)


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


class _OfViews:
    def __init__(self, stock: Any, hook: Callable[..., Any]) -> None:
        @functools.wraps(stock)
        def method(*args: Any, **kwargs: Any) -> Any:
            return hook(stock, *args, **kwargs)

        never_compile(method)
        self.stock, self._method = stock, method

    def __get__(self, tensor: torch.Tensor | None, owner: type | None = None) -> Any:
        if tensor is not None and views.is_view(tensor):
            return types.MethodType(self._method, tensor)
        return self.stock.__get__(tensor, owner)

    # By these, torch.compile tells whether a subclass has overridden the method.
    __class__ = types.MethodDescriptorType  # type: ignore[assignment]

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.stock

    def __hash__(self) -> int:
        return hash(self.stock)


never_compile(_OfViews.__get__)
