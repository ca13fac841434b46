"""Views of ordinary tensors under `torch.inference_mode()`.

Such a view shares its base's version counter, so it must be an ordinary tensor too. On XLA a view
is a new tensor, and so we make it outside the mode. The kernels that do so take milliseconds to
register and microseconds to pass through. So a block leaves them for the next, and they go once
they have cost as much in views that did not need them.
"""

import contextlib
from typing import Any

import torch

from torch_bridge._dispatch import stacks
from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._dispatch.kernels import ruled
from torch_bridge._dispatch.stacks import Height
from torch_bridge._fixes.arguments import aten
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import state, xla
from torch_bridge._runtime.dispatcher import OpOverload

_MAX_IDLE_VIEWS = 200
# `nn.Parameter` and `as_subclass` refuse a result of these that has passed through Python.
_UNTOUCHED = {aten.detach.default, aten.alias.default}


def _example(x: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode():
        return x.t()[1:]


def _view(_op: OpOverload, stock: Kernel, keys: Any, base: torch.Tensor, *values: Any) -> Any:
    if not torch.is_inference_mode_enabled():
        _blocks.note_idle_view()
    elif is_on_xla(base) and not base.is_inference():
        return state.call_outside_inference_mode(stock, keys, base, *values)
    return stock(keys, base, *values)


def _alias(_op: OpOverload, stock: Kernel, contents: torch.Tensor) -> Any:
    """Functionalization wraps this result, and the wrapper is ordinary if its contents are."""
    if torch.is_inference_mode_enabled() and state.is_making_view():
        return state.call_outside_inference_mode(stock, contents)
    return stock(contents)


class _Blocks:
    """The open blocks of all threads, and the kernels that they need."""

    def __init__(self) -> None:
        self._open: set[int] = set()
        self._kernels: contextlib.ExitStack | None = None
        self._idle_views = 0

    def add(self, block: object) -> None:
        with stacks.lock:
            self._open.add(id(block))
            self._idle_views = 0
            if self._kernels is None and xla.is_started() and not state.is_in_bad_fork():
                views, height = set(state.view_ops()) - _UNTOUCHED, Height.ABOVE_FIXES
                self._kernels = ruled(views, "Functionalize", _view, height)
                self._kernels.enter_context(ruled([aten.alias_copy.default], "XLA", _alias, height))

    def discard(self, block: object) -> None:
        self._open.discard(id(block))

    def note_idle_view(self) -> None:
        self._idle_views += 1
        if self._idle_views > _MAX_IDLE_VIEWS:
            with stacks.lock:
                if not self._open:
                    self.close()

    def close(self) -> None:
        with stacks.lock:
            if self._kernels is not None:
                self._kernels.close()
            self._kernels = None
            self._open.clear()


_blocks = _Blocks()


def _follow_blocks() -> contextlib.AbstractContextManager[Any]:
    if torch.is_inference_mode_enabled():
        _blocks.add(_blocks)  # we will not see this block end
    return contextlib.closing(_blocks)


inference_mode = Fix(
    "inference_mode",
    "fails on any view of a tensor that was made outside the mode, such as a layer's weight",
    dtypes=(torch.float32,),
    example=_example,
    while_on=_follow_blocks,
)


@inference_mode.wrap("torch.inference_mode.__enter__")
def _enter(stock: Kernel, self: torch.inference_mode) -> None:
    if self.mode:
        _blocks.add(self)
    stock(self)


@inference_mode.wrap("torch.inference_mode.__exit__")
def _exit(stock: Kernel, self: torch.inference_mode, *error: Any) -> None:
    stock(self, *error)
    if torch.is_inference_mode_enabled():
        _blocks.add(self)  # for the block around it, if the runtime has started since
    _blocks.discard(self)
