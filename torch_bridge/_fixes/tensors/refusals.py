"""Clear errors for sparse tensors, and for views that a subclass cannot take on the device."""

from typing import Any, NoReturn

import torch

from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._fixes.arguments import aten
from torch_bridge._runtime import xla
from torch_bridge._runtime.dispatcher import (
    OpOverload,
    dispatch_key,
    is_functional,
    serving_sparse_xla,
)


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


def _sparse_example(x: torch.Tensor) -> bool:
    """Whether a sparse tensor is either made or refused in a few words."""
    try:
        x.cpu().to_sparse().to(x.device)
    except NotImplementedError as error:
        return "\n" not in str(error)
    return True


def _refuse_sparse(op: OpOverload, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        f"an XLA device has no sparse tensors, so the SparseXLA backend cannot run {op}. Keep the "
        "sparse tensor and its operands on the CPU, or call `to_dense()` before moving it."
    )


sparse_refusal = Fix(
    "sparse_refusal",
    "refuses a sparse tensor with pages of the dispatcher's tables",
    dtypes=(torch.float32,),
    example=_sparse_example,
    while_on=lambda: serving_sparse_xla(_refuse_sparse),
)
