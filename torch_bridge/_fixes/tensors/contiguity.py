"""Ops that copy a view, or give it back, according to its layout."""

import functools
from typing import Any

import torch

from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._fixes.arguments import aten
from torch_bridge._fixes.tensors import layout, methods
from torch_bridge._runtime import targets


def _example(x: torch.Tensor) -> torch.Tensor:
    x = x.clone()
    for copy in x[:, 1:].contiguous(), x.t().reshape(-1), x[:, ::2].ravel():
        copy.zero_()
    return x


def _is_row_major(memory_format: Any = torch.contiguous_format) -> bool:
    """The device has no record of which tensors are channels-last."""
    return memory_format in (torch.contiguous_format, 0)  # a schema's default is a number


def _contiguous_method(
    stock: Kernel, self: torch.Tensor, *args: Any, **options: Any
) -> torch.Tensor:
    result = stock(self, *args, **options)
    if _is_row_major(**options) and not layout.is_contiguous(result):
        return result.clone(memory_format=torch.contiguous_format)
    return result


def _is_contiguous(stock: Kernel, self: torch.Tensor, *args: Any, **options: Any) -> bool:
    claim = stock(self, *args, **options)
    # torch compares the answer with that of its C++, as in the guards of torch.compile.
    if methods.is_called_by_torch() or not _is_row_major(**options):
        return claim
    return layout.is_contiguous(self)


def _reshape(stock: Kernel, self: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """A rule for the op would see products and backward passes, and slow tracing by a fifth."""
    result, found = stock(self, *args, **kwargs), layout.layout_of(self)
    is_view = found is None or found.is_contiguous or layout.can_view(found, result)
    return result if is_view else result.clone()


contiguous = Fix(
    "contiguous",
    "takes every view for contiguous, so `contiguous`, `reshape`, `flatten` and `ravel` never copy",
    dtypes=(torch.float32,),
    example=_example,
    while_on=functools.partial(
        methods.replaced,
        contiguous=_contiguous_method,
        is_contiguous=_is_contiguous,
        reshape=_reshape,
        reshape_as=_reshape,
    ),
)
contiguous.wrap(targets.TRACE_VALUE)(methods.as_torchs_own)


# These ops are made of others at the first key that they meet, which `inference_mode` moves down.
@contiguous.wrap(aten.flatten.using_ints, key="AutogradXLA")
@contiguous.wrap(aten.flatten.using_ints, key="Functionalize")
def _flatten(stock: Kernel, self: torch.Tensor, start_dim: int, end_dim: int) -> torch.Tensor:
    return _reshape(stock, self, start_dim, end_dim)


@contiguous.wrap(aten.ravel.default, key="AutogradXLA")
@contiguous.wrap(aten.ravel.default, key="Functionalize")
def _ravel(stock: Kernel, self: torch.Tensor) -> torch.Tensor:
    return stock(self if layout.is_contiguous(self) else self.clone())


@contiguous.wrap(aten.contiguous.default, key="AutogradXLA")
@contiguous.wrap(aten.contiguous.default, key="Functionalize")
def _contiguous(stock: Kernel, self: torch.Tensor, memory_format: Any) -> torch.Tensor:
    """TorchScript and `torch.ops` come this way."""
    if _is_row_major(memory_format) and not layout.is_contiguous(self):
        return self.clone()
    return stock(self, memory_format)
