"""Gathering from slots, and writing or reducing into them."""

from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

import xla_ops
from torch_bridge._dispatch.dtypes import NUMBERS
from torch_bridge._dispatch.examples import NAN, longs, with_gradient
from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._fixes.arguments import aten
from torch_bridge._fixes.ops.backward import correct_gradients
from torch_bridge._runtime import xla
from xla_ops.internal import is_dense, overwrite

gather = Fix(
    "gather",
    "fails on 0-d or empty tensors and, on a TPU, on an index that is smaller than the input",
    example=lambda x: (
        x[0].gather(0, longs(x, 1)[0]),
        x.gather(1, longs(x, 5, 0, 2, 2).view(2, 2)),
    ),
)


def _is_odd(self: torch.Tensor, index: torch.Tensor) -> bool:
    return not (0 < self.ndim == index.ndim and index.numel())


def _misreads_index(self: torch.Tensor, dim: int, index: torch.Tensor) -> bool:
    if _is_odd(self, index):
        return True
    return xla.platform() == "tpu" and _reached_shape(self, dim, index) != list(self.shape)


def _reached_shape(x: torch.Tensor, dim: int, index: torch.Tensor) -> list[int]:
    shape = list(index.shape)
    shape[dim] = x.shape[dim]
    return shape


@gather.compose(aten.gather.default, when=_misreads_index)
def _gather(
    stock: Kernel, self: torch.Tensor, dim: int, index: torch.Tensor, sparse_grad: bool
) -> torch.Tensor:
    if not index.numel():
        return self.new_empty(index.shape)
    if _is_odd(self, index):
        line, places = (torch.view_copy(tensor, [-1]) for tensor in (self, index))
        return torch.view_copy(stock(line, 0, places, sparse_grad), index.shape)
    for axis, size in enumerate(_reached_shape(self, dim, index)):
        self = torch.slice_copy(self, axis, 0, size)
    return stock(self, dim, index, sparse_grad)


scatter = Fix(
    "scatter",
    "fails on 0-d or empty tensors; on a TPU it adds up repeated indices and can zero the "
    "untouched elements, and so does `put_`",
    on_host=True,
    dtypes=NUMBERS,
    example=lambda x: (
        x[3].scatter(0, longs(x, 1, 1), 2, reduce="multiply"),
        x[3, 0].scatter(0, longs(x, 0)[0], 1),
        x[3:].scatter(1, longs(x, 1, 1, 3)[None], 1),
        x[3].scatter(0, longs(x, 0, 0, 0, 0, 1, 1), 2),
        x[3].put(longs(x, 1, 1, -1), x.new_ones(3)),
    ),
)


def _takes_dense_path(self: torch.Tensor, index: torch.Tensor) -> bool:
    return xla.platform() == "tpu" and is_dense(self.numel(), index.numel())


def _is_odd_or_dense(self: torch.Tensor, index: torch.Tensor) -> bool:
    return _is_odd(self, index) or _takes_dense_path(self, index)


@scatter.lower(aten.scatter.src, aten.scatter.value, when=_is_odd_or_dense)
def _scatter(self: Array, dim: int, index: Array, src: Array, /) -> Array:
    return overwrite(self, dim, index, _as_source(src, index, self))


@scatter.lower(aten.scatter.reduce, aten.scatter.value_reduce)
def _scatter_by_name(self: Array, dim: int, index: Array, src: Array, /, reduce: str) -> Array:
    source = _as_source(src, index, self)
    return xla_ops.scatter_reduce(self, dim, index, source, "sum" if reduce == "add" else "prod")


@scatter.lower(aten.scatter_add.default, when=_is_odd)
def _scatter_add(self: Array, dim: int, index: Array, src: Array) -> Array:
    return xla_ops.scatter_reduce(self, dim, index, src, "sum")


@scatter.lower(aten.put.default, when=_takes_dense_path)
def _put(self: Array, index: Array, source: Array, accumulate: bool) -> Array:
    places = jnp.where(index < 0, index + self.size, index).ravel()
    write = _scatter_add if accumulate else _scatter
    return write(self.ravel(), 0, places, source.ravel()).reshape(self.shape)


def _as_source(src: Array, index: Array, like: Array) -> Array:
    return (src if src.ndim else jnp.broadcast_to(src, index.shape)).astype(like.dtype)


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


@index_reduce.wrap(aten.index_reduce.default, key="AutogradXLA")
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
