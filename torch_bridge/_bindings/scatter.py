"""Reducing into slots."""

from typing import Any

import torch
from jax import Array

import xla_ops
from torch_bridge._bindings.arguments import aten
from torch_bridge._bindings.gradients import correct_gradients
from torch_bridge._dispatch.dtypes import NUMBERS
from torch_bridge._dispatch.examples import NAN, longs, with_gradient
from torch_bridge._dispatch.fix import Fix, Kernel

scatter_reduce = Fix(
    "scatter_reduce",
    "the CPU plugin drops NaN",
    on_host=True,
    dtypes=NUMBERS,
    example=lambda x: [
        x[3].scatter_reduce(0, longs(x, 0, 0, 1, 3), x[0], reduce, include_self=reduce == "amax")
        for reduce in ("amax", "amin", "mean")
    ],
)


@scatter_reduce.lower(aten.scatter_reduce.two)
def _scatter_reduce(
    self: Array, dim: int, index: Array, src: Array, reduce: Any, include_self: bool
) -> Array:
    return xla_ops.scatter_reduce(self, dim, index, src, reduce, include_self=include_self)


index_reduce = Fix(
    "index_reduce",
    "its gradient loses NaN",
    on_host=True,
    dtypes=NUMBERS,
    example=with_gradient(lambda x: x[2:].index_reduce(0, longs(x, 1, 1), x[:2], "amax")),
)


@index_reduce.lower(aten.index_reduce.default)
def _index_reduce(
    self: Array, dim: int, index: Array, source: Array, reduce: Any, include_self: bool
) -> Array:
    return xla_ops.index_reduce(self, dim, index, source, reduce, include_self=include_self)


@index_reduce.around_autograd(aten.index_reduce.default)
def _index_reduce_with_cpu_gradient(
    stock: Kernel,
    self: torch.Tensor,
    dim: int,
    index: torch.Tensor,
    source: torch.Tensor,
    reduce: str,
    include_self: bool,
) -> torch.Tensor:
    """Nothing equals a NaN extreme, so its shares are 0 * inf, which XLA simplifies to 0."""
    result = stock(self, dim, index, source, reduce, include_self)
    if reduce not in ("amax", "amin") or not result.requires_grad:
        return result
    lost, index = result.isnan(), index.to(result.device)
    own = lost if include_self else lost.index_fill(dim, index.long(), False)
    return correct_gradients(
        result,
        lambda gradient: gradient.masked_fill(own, NAN),
        lambda gradient: gradient.masked_fill(lost.index_select(dim, index), NAN),
    )
