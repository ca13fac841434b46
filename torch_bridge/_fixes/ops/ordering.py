"""Sorting and searching."""

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

import xla_ops
from torch_bridge._dispatch.dtypes import NUMBERS
from torch_bridge._dispatch.fix import Fix
from torch_bridge._dispatch.promotion import promoted, result_type
from torch_bridge._fixes.arguments import aten

_BY_SIGN_BIT = "ranks a NaN with its sign bit set, as 0/0 gives, lowest"

sort = Fix(
    "sort",
    f"{_BY_SIGN_BIT}; ranks -0.0 below 0.0",
    example=lambda x: (x.sort(stable=True), x.sort(dim=1, descending=True, stable=True)),
)


@sort.lower(aten.sort.default)
def _sort(self: Array, dim: int, descending: bool) -> tuple[Array, Array]:
    return xla_ops.sort(self, dim, descending=descending)


@sort.lower(aten.sort.stable)
def _sort_stable(
    self: Array, _stable: bool | None, dim: int, descending: bool
) -> tuple[Array, Array]:
    return _sort(self, dim, descending)


topk = Fix("topk", _BY_SIGN_BIT, dtypes=NUMBERS, example=lambda x: x.topk(2).values)


@topk.lower(aten.topk.default)
def _topk(self: Array, k: int, dim: int, largest: bool, _sorted: bool) -> tuple[Array, Array]:
    return xla_ops.topk(self, k, dim, largest=largest)


kthvalue = Fix("kthvalue", _BY_SIGN_BIT, dtypes=NUMBERS, example=lambda x: x.kthvalue(1).values)


@kthvalue.lower(aten.kthvalue.default)
def _kthvalue(self: Array, k: int, dim: int, keepdim: bool) -> tuple[Array, Array]:
    return xla_ops.kthvalue(self, k, dim, keepdims=keepdim)


median = Fix(
    "median", on_host=True, dtypes=NUMBERS, example=lambda x: (x.median(), x.median(1).values)
)


@median.lower(aten.median.default)
def _median(self: Array) -> Array:
    return xla_ops.median(self.ravel()).values if self.size else _nan_as(self.dtype)


@median.lower(aten.median.dim)
def _median_dim(self: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
    return xla_ops.median(self, dim, keepdims=keepdim)


nanmedian = Fix(
    "nanmedian",
    on_host=True,
    dtypes=NUMBERS,
    example=lambda x: (x.nanmedian(), x.nanmedian(1).values),
)


@nanmedian.lower(aten.nanmedian.default)
def _nanmedian(self: Array) -> Array:
    return xla_ops.nanmedian(self.ravel()).values if self.size else _nan_as(self.dtype)


@nanmedian.lower(aten.nanmedian.dim)
def _nanmedian_dim(self: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
    return xla_ops.nanmedian(self, dim, keepdims=keepdim)


def _nan_as(dtype: np.dtype) -> Array:
    return jnp.asarray(jnp.nan).astype(dtype)


searchsorted = Fix(
    "searchsorted",
    on_host=True,
    dtypes=NUMBERS,
    example=lambda x: torch.searchsorted(x[3].sort()[0], x),
)


@searchsorted.lower(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def _searchsorted(
    sorted_sequence: Array,
    self: Array,
    out_int32: bool,
    right: bool,
    side: str | None,
    sorter: Array | None,
) -> Array:
    if sorter is not None:
        sorted_sequence = jnp.take_along_axis(sorted_sequence, sorter, -1)
    dtype = result_type(sorted_sequence, self)
    places = xla_ops.searchsorted(
        sorted_sequence.astype(dtype), self.astype(dtype), right=right or side == "right"
    )
    return places.astype(jnp.int32 if out_int32 else jnp.int64)


bucketize = Fix(
    "bucketize",
    on_host=True,
    dtypes=NUMBERS,
    example=lambda x: torch.bucketize(x, x[3].sort()[0], right=True),
)


@bucketize.lower(aten.bucketize.Tensor, aten.bucketize.Scalar)
def _bucketize(self: Array, boundaries: Array, out_int32: bool, right: bool) -> Array:
    return _searchsorted(boundaries, self, out_int32, right, None, None)


isin = Fix("isin", on_host=True, dtypes=NUMBERS, example=lambda x: torch.isin(x, x[0]))


@isin.lower(aten.isin.Tensor_Tensor, aten.isin.Tensor_Scalar, aten.isin.Scalar_Tensor)
@promoted
def _isin(elements: Array, test_elements: Array, /, _assume_unique: bool, invert: bool) -> Array:
    return xla_ops.isin(elements, test_elements) ^ invert
