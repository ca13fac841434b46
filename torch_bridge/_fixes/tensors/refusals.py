"""Clear errors for the views that a subclass which wraps a tensor cannot take on the device."""

from typing import Any, NoReturn

import torch

from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._fixes.arguments import aten
from torch_bridge._runtime import xla
from torch_bridge._runtime.dispatcher import OpOverload, dispatch_key, is_functional


def _example(x: torch.Tensor) -> bool:
    """Whether a view is either served or refused in plain words, as a subclass would take it."""
    try:
        with dispatch_key(torch.DispatchKey.Functionalize, on=False):
            x.t()
    except RuntimeError as error:
        return "__torch_dispatch__" in str(error)
    return True


subclass_refusal = Fix(
    "subclass_refusal",
    "a view taken in a subclass's `__torch_dispatch__` fails an internal assertion, or crashes",
    dtypes=(torch.float32,),
    example=_example,
)


def _has_functionalization() -> bool:
    return not xla.flag_is_set("XLA_DISABLE_FUNCTIONALIZATION")


# Functionalization serves every other view, so these come here only when it is off.
@subclass_refusal.wrap(
    aten.permute.default,
    aten.select.int,
    aten.slice.Tensor,
    aten.t.default,
    provided=_has_functionalization,
)
def _view(op: OpOverload, stock: Kernel, self: torch.Tensor, *values: Any) -> torch.Tensor:
    if is_functional(self):
        _refuse_view(op)
    return stock(self, *values)


@subclass_refusal.wrap(aten.view.dtype)
def _view_as_dtype(self: torch.Tensor, dtype: torch.dtype) -> NoReturn:
    _refuse_view(aten.view.dtype)


def _refuse_view(op: OpOverload) -> NoReturn:
    raise NotImplementedError(
        f"an XLA device cannot take the view {op} while functionalization is off, as it is inside "
        "a tensor subclass's `__torch_dispatch__`. Take the view of the plain tensor outside it, "
        f"or make a copy with `torch.{op.overloadpacket.__name__}_copy`."
    )
