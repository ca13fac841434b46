"""Writing through a mask, which needs no list of the places where it holds."""

import math
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from torch_bridge._dispatch.dtypes import WIDE_FLOATS
from torch_bridge._dispatch.examples import with_gradient
from torch_bridge._dispatch.fix import Fix, Kernel, host_op
from torch_bridge._fixes.arguments import Sizes, aten
from torch_bridge._fixes.ops.counting import compacted
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime.dispatcher import with_views

Indices = list[torch.Tensor | None]


def _assigned(x: torch.Tensor) -> torch.Tensor:
    result = x.clone()
    result[x > 1] = 0
    result[torch.arange(4, device=x.device) % 2 == 0] = x[2:]
    return result


mask_assignment = host_op("mask_assignment", needs=("cumsum",), example=with_gradient(_assigned))


@mask_assignment.wrap(aten.index_put_.default, key="AutogradXLA")
def _index_put_(
    stock: Kernel, self: torch.Tensor, indices: Indices, values: torch.Tensor, accumulate: bool
) -> torch.Tensor:
    """Up here, because torch's derivative for `values` would list the places."""
    if not _is_one_mask(self, indices, values):
        return stock(self, indices, values, accumulate)
    return self.copy_(_through_mask(self, indices, values, accumulate))


@mask_assignment.wrap(aten.index_put.default, key="AutogradXLA")
def _index_put(stock: Kernel, *values: Any) -> torch.Tensor:
    return (_through_mask if _is_one_mask(*values[:3]) else stock)(*values)


@mask_assignment.wrap(aten.index_put.default)
def _index_put_without_autograd(stock: Kernel, *values: Any) -> torch.Tensor:
    return (with_views(_through_mask) if _is_one_mask(*values[:3]) else stock)(*values)


def _is_one_mask(x: torch.Tensor, indices: Indices, values: torch.Tensor) -> bool:
    """Whether the call is sound, as far as shapes tell, and has no index but a mask."""
    *before, mask = indices or [None]
    if mask is None or mask.dtype != torch.bool or any(index is not None for index in before):
        return False
    if not (is_on_xla(x) and is_on_xla(mask) and (is_on_xla(values) or not values.ndim)):
        return False
    start, end = len(before), len(before) + mask.ndim
    if not mask.ndim or x.shape[start:end] != mask.shape or values.dtype != x.dtype:
        return False
    wanted = (*x.shape[:start], None, *x.shape[end:])
    fits = (
        b is None or a in (1, b) for a, b in zip(values.shape[::-1], wanted[::-1], strict=False)
    )
    return bool(x.numel() and values.numel()) and values.ndim <= len(wanted) and all(fits)


def _through_mask(
    x: torch.Tensor, indices: Any, values: torch.Tensor, accumulate: bool
) -> torch.Tensor:
    start, mask = len(indices) - 1, indices[-1]
    after = x.ndim - start - mask.ndim
    values = values.to(x.device)
    values = values.reshape((1,) * (start + 1 + after - values.ndim) + values.shape)
    if (count := values.shape[start]) > 1:
        ranks = (mask.flatten().cumsum(0) - 1).clamp(0, count - 1)
        values = values.index_select(start, ranks).unflatten(start, mask.shape)
    else:
        values = values.unflatten(start, (1,) * mask.ndim)
    mask = mask.reshape(mask.shape + (1,) * after)
    return torch.where(mask, x + values if accumulate else values, x)


masked_scatter = Fix(
    "masked_scatter",
    "fails under SPMD and on some masks that broadcast, as in `jacrev` of `masked_select`",
    on_host=True,
    dtypes=WIDE_FLOATS,
    example=lambda x: (
        with_gradient(lambda x: x.masked_scatter(x > 0, x.flip(0)))(x),
        x.masked_scatter(x[3] > 0, x.flip(0)),
    ),
)


def _has_bool_mask(mask: torch.Tensor) -> bool:
    return mask.dtype == torch.bool


@masked_scatter.lower(aten.masked_scatter.default, when=_has_bool_mask)
def _masked_scatter(self: Array, mask: Array, source: Array) -> Array:
    """torch_xla's has a dynamic shape on the way, which cannot be sharded."""
    self, mask = jnp.broadcast_arrays(self, mask)
    if not source.size:
        return self
    ranks = jnp.cumsum(mask, dtype=jnp.int32).reshape(mask.shape) - 1
    return jnp.where(mask, jnp.take(source, ranks, mode="clip").astype(self.dtype), self)


@masked_scatter.lower(aten.masked_scatter_backward.default)
def _masked_scatter_backward(grad_output: Array, mask: Array, sizes: Sizes) -> Array:
    grad, mask = (x.ravel() for x in jnp.broadcast_arrays(grad_output, mask))
    return compacted(grad, mask, math.prod(sizes)).reshape(sizes)
