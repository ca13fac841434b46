"""Views of ordinary tensors under `torch.inference_mode()`.

Such a view shares its base's version counter, so it must be an ordinary tensor too. On XLA a view
is a new tensor, and so we make it outside the mode. The kernels that do so are in place only while
a block is open, so that training pays nothing for them.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torch_bridge._dispatch.fix import Fix
from torch_bridge._dispatch.installation import override
from torch_bridge._dispatch.kernels import kernel_at
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import state, xla
from torch_bridge._runtime.dispatcher import never_compile

_KEY = "Functionalize"


def _example(x: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode():
        return x.t()[1:]


inference_mode = Fix(
    "inference_mode",
    "fails on any view of a tensor that was made outside the mode, such as a layer's weight",
    dtypes=(torch.float32,),
    example=_example,
)


def _view(
    stock: Callable[..., Any], keys: Any, base: torch.Tensor, /, *args: Any, **kwargs: Any
) -> Any:
    if torch.is_inference_mode_enabled() and is_on_xla(base) and not base.is_inference():
        return state.call_outside_inference_mode(stock, keys, base, *args, **kwargs)
    return stock(keys, base, *args, **kwargs)


never_compile(_view)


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
                self._kernels = override(
                    (op, _KEY, functools.partial(_view, kernel_at(op, _KEY)))
                    for op in state.view_ops()
                    # `nn.Parameter` refuses a detached tensor that has passed through Python.
                    if op is not torch.ops.aten.detach.default
                )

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


@inference_mode.patch("torch.inference_mode")
def _watch_blocks() -> Iterator[None]:
    mode: Any = torch.inference_mode
    blocks = _Blocks()
    stock_enter, stock_exit = mode.__enter__, mode.__exit__
    watching = True

    def enter(self: torch.inference_mode) -> None:
        if self.mode:
            blocks.add(self)
        stock_enter(self)

    def exit_(self: torch.inference_mode, *error: Any) -> None:
        stock_exit(self, *error)
        if watching and torch.is_inference_mode_enabled():
            blocks.add(self)  # for the block around it, if the runtime has started since
        blocks.discard(self)

    never_compile(enter)
    never_compile(exit_)
    if torch.is_inference_mode_enabled():
        blocks.add(blocks)  # we will not see this block end
    mode.__enter__, mode.__exit__ = enter, exit_
    try:
        yield
    finally:
        watching = False
        mode.__enter__, mode.__exit__ = stock_enter, stock_exit
        blocks.close()
