"""Ops that fail on a tensor with no dimensions, or no elements."""

from typing import Any

import torch

from torch_bridge._bindings.arguments import aten
from torch_bridge._dispatch.fix import Fix, Kernel

zero_dim = Fix(
    "zero_dim",
    "`squeeze`, `index_select`, `roll` and their kin fail on 0-d or empty tensors",
    example=lambda x: (x[0, 0].any(0), x[0, 0].squeeze(0)),
)


def _is_0d(self: torch.Tensor) -> bool:
    return not self.ndim


@zero_dim.compose(
    aten.any.dim,
    aten.all.dim,
    aten.flip.default,
    aten.index_add.default,
    aten.index_copy.default,
    aten.index_select.default,
    when=_is_0d,
)
def _as_one_element(stock: Kernel, *values: Any) -> torch.Tensor:
    lines = (torch.view_copy(v, [-1]) if isinstance(v, torch.Tensor) else v for v in values)
    return torch.view_copy(stock(*lines), [])


@zero_dim.compose(aten.squeeze_copy.dim, aten.squeeze_copy.dims, when=_is_0d)
def _squeeze_copy(self: torch.Tensor, _dim: int | list[int]) -> torch.Tensor:
    return self.clone()


def _is_empty(self: torch.Tensor) -> bool:
    return not self.numel()


# This one stays out of the example, because torch_xla divides by zero and ends the process.
@zero_dim.compose(aten.roll.default, when=_is_empty)
def _roll(self: torch.Tensor, _shifts: list[int], _dims: list[int]) -> torch.Tensor:
    return self.clone()
