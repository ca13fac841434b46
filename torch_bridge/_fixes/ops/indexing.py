"""Slices, and indexing by tensors."""

import itertools
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_bridge._dispatch.examples import longs, with_gradient
from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._fixes.arguments import aten
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime.dispatcher import OpOverload, is_tracing_without_data

Bound = int | None

slice_ = Fix(
    "slice",
    "fails on a bound before the front, such as `x[-8:]` of 3 rows",
    example=with_gradient(lambda x: torch.cat([x[-8:], x[:-5], x[-9:2:3]])),
)


@slice_.wrap(aten.slice_copy.Tensor)
def _slice_copy(
    stock: Kernel, self: torch.Tensor, dim: int, start: Bound, end: Bound, step: int
) -> torch.Tensor:
    return stock(self, dim, _from_front(start, self, dim), _from_front(end, self, dim), step)


@slice_.wrap(aten.slice_scatter.default)
def _slice_scatter(
    stock: Kernel,
    self: torch.Tensor,
    src: torch.Tensor,
    dim: int,
    start: Bound,
    end: Bound,
    step: int,
) -> torch.Tensor:
    if src.ndim == self.ndim and 0 in src.shape:
        return self.clone()
    return stock(self, src, dim, _from_front(start, self, dim), _from_front(end, self, dim), step)


def _from_front(bound: Bound, x: torch.Tensor, dim: int) -> Bound:
    return 0 if type(bound) is int and bound < 0 and -bound > x.size(dim) else bound


index = Fix(
    "index",
    "fails on int32 indices beside int64 ones or a mask; `x[i, 1:, j]` reads from the front",
    example=with_gradient(lambda x: x[longs(x, 0, 2).int(), longs(x, 1, 0)]),
)


@index.wrap(aten.index.Tensor)
def _index(stock: Kernel, self: torch.Tensor, indices: list[torch.Tensor | None]) -> torch.Tensor:
    # torch_xla would reorder the dimensions by strides, and apply those to the base of a slice.
    has_gap = any(a is None and b is not None for a, b in itertools.pairwise(indices[1:]))
    return _in_one_dtype(stock, self.clone() if has_gap else self, indices)


@index.wrap(aten.index_put_.default, aten._index_put_impl_.default)
def _in_one_dtype(
    stock: Kernel, self: torch.Tensor, indices: list[torch.Tensor | None], *rest: Any
) -> torch.Tensor:
    if len(indices) > 1 and len({i.dtype for i in indices if i is not None}) > 1:
        indices = [i.long() if i is not None and i.dtype == torch.int32 else i for i in indices]
    return stock(self, indices, *rest)


index_fill = Fix(
    "index_fill",
    "ignores negative indices; fails on a 0-d tensor",
    example=lambda x: (x.index_fill(1, longs(x, -1, 0), 1), x[0, 0].index_fill(0, longs(x, 0), 1)),
)


@index_fill.lower(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def _index_fill(self: Array, dim: int, index: Array, value: Array) -> Array:
    if not self.size:
        return self
    x = jnp.atleast_1d(self)
    chosen = jnp.zeros(x.shape[dim], bool).at[index].set(True)
    chosen = lax.broadcast_in_dim(chosen, x.shape, [dim % x.ndim])
    return jnp.where(chosen, value.astype(x.dtype), x).reshape(self.shape)


computed_index = Fix(
    "computed_index",
    "ends the process on an index that is one of several results of an op, as those of `sort` are",
    guard=True,
    dtypes=(torch.float32,),
    example=lambda x: x.index_select(1, x[3].sort().indices),
)


@computed_index.wrap(
    aten.index_select.default,
    aten.index_add.default,
    aten.index_add_.default,
    aten.index_copy.default,
    aten.index_copy_.default,
    aten.embedding.default,
    key="Functionalize",
)
def _with_index_of_its_own(op: OpOverload, stock: Kernel, *arguments: Any) -> torch.Tensor:
    values, place = list(arguments), 1 if op is aten.embedding.default else 2
    index = values[place]
    if is_on_xla(index) and index.dim() < 2 and not is_tracing_without_data():
        values[place] = torch.expand_copy(index, index.shape)
    return stock(*values)
