"""Moving a tensor between the host and the device by `.data`, or by the name of a type."""

import functools
import re
from typing import Any

import torch

from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._fixes.tensors import methods
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import state, storage, targets, views

_XLA_TYPE = re.compile(r"torch\.xla\.(\w+)Tensor")
_DTYPES = {
    "BFloat16": torch.bfloat16,
    "Bool": torch.bool,
    "Byte": torch.uint8,
    "Char": torch.int8,
    "ComplexDouble": torch.complex128,
    "ComplexFloat": torch.complex64,
}


def _set_data(stock: Kernel, self: torch.Tensor, value: Any) -> None:
    """torch can give a tensor only contents of its own C++ class, so we exchange the whole."""
    try:
        stock(self, value)
    except RuntimeError as refusal:
        if "incompatible tensor type" not in str(refusal):
            raise
        with views.unseen_by_subclasses():
            if not (_crosses(self, value) and _take_data(self, value)):
                raise


def _crosses(x: torch.Tensor, value: torch.Tensor) -> bool:
    return (_is_on_host(x) and views.holds_xla_data(value)) or (
        views.holds_xla_data(x) and _is_on_host(value)
    )


def _is_on_host(x: torch.Tensor) -> bool:
    is_dense = x.layout == torch.strided and not (x.is_nested or x.is_quantized)
    return x.is_cpu and is_dense and not state.has_own_dispatch(x)


def _take_data(x: torch.Tensor, value: torch.Tensor) -> bool:
    if not x.is_leaf or (x.grad is not None and x.grad.shape != value.shape):
        return False
    contents = value.data.requires_grad_(x.requires_grad)
    if x.grad is not None:  # torch lets us attach none from another device
        contents.grad = x.grad.to(contents)
    if not storage.detach_from_graphs(x):
        return False
    state.take_contents(x, contents)
    return True


def _data_example(x: torch.Tensor) -> torch.Tensor:
    weight = torch.nn.Parameter(x.cpu())
    weight.data = weight.data.to(x.device)
    return weight


set_data = Fix(
    "set_data",
    "`p.data = p.data.to(device)` raises",
    dtypes=(torch.float32,),
    example=_data_example,
    while_on=functools.partial(methods.setter_replaced, "data", _set_data),
)


def _type(stock: Kernel, self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    name = args[0] if args else kwargs.get("dtype")
    match = _XLA_TYPE.fullmatch(name) if isinstance(name, str) else None
    dtype = match and (_DTYPES.get(match[1]) or vars(torch).get(match[1].lower()))
    if not isinstance(dtype, torch.dtype):
        return stock(self, *args, **kwargs)
    kwargs.pop("dtype", None)
    return self.to(self.device if is_on_xla(self) else "xla", dtype, *args[1:], **kwargs)


type_name = Fix(
    "type_name",
    "`y.type(x.type())` raises",
    dtypes=(torch.float32,),
    example=lambda x: x[2:].cpu().long().type(x.type()),
    while_on=functools.partial(methods.replaced, lambda _: True, type=_type),
)
type_name.wrap(targets.TRACE_VALUE)(methods.as_torchs_own)
