"""Views of ordinary tensors under `torch.inference_mode()`.

Such a view shares its base's version counter, so it must be an ordinary tensor too. On XLA a view
is a new tensor, and so we make it outside the mode. The kernels that do so are in place only while
a block is open, so that training pays nothing for them.
"""

import contextlib
import threading
from typing import Any

import torch

from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._dispatch.kernels import ruled
from torch_bridge._dispatch.stacks import Height
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import state, xla
from torch_bridge._runtime.dispatcher import OpOverload

_KEY = "Functionalize"


def _example(x: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode():
        return x.t()[1:]


def _view(_op: OpOverload, stock: Kernel, keys: Any, base: torch.Tensor, *values: Any) -> Any:
    if torch.is_inference_mode_enabled() and is_on_xla(base) and not base.is_inference():
        return state.call_outside_inference_mode(stock, keys, base, *values)
    return stock(keys, base, *values)


class _Blocks:
    """The open blocks of all threads, and the kernels that they need."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._open: set[int] = set()
        self._kernels: contextlib.ExitStack | None = None

    def add(self, block: object) -> None:
        with self._lock:
            self._open.add(id(block))
            if self._kernels is None and xla.is_started():
                # `nn.Parameter` refuses a detached tensor that has passed through Python.
                views = set(state.view_ops()) - {torch.ops.aten.detach.default}
                self._kernels = ruled(views, _KEY, _view, Height.ABOVE_FIXES)

    def discard(self, block: object) -> None:
        with self._lock:
            self._open.discard(id(block))
            if not self._open:
                self.close()

    def close(self) -> None:
        with self._lock:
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
