"""Sorting and searching."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

import xla_ops
from torch_bridge._bindings.promotion import promoted
from torch_bridge._registry import NUMBERS, REALS, Fix

_BY_SIGN_BIT = "ranks a NaN with its sign bit set, as 0/0 gives, lowest"

sort = Fix(
    "sort",
    f"{_BY_SIGN_BIT}; ranks -0.0 below 0.0",
    REALS,
    lambda x: (x.sort(stable=True), x.sort(dim=1, descending=True, stable=True)),
)
sort.lower("sort")(lambda x, dim, descending: xla_ops.sort(x, dim, descending=descending))
sort.lower("sort.stable")(lambda x, _, dim, descending: xla_ops.sort(x, dim, descending=descending))

Fix("topk", _BY_SIGN_BIT, NUMBERS, lambda x: x.topk(2).values).lower()(
    lambda x, k, dim, largest, _sorted: xla_ops.topk(x, k, dim, largest=largest)
)
Fix("kthvalue", _BY_SIGN_BIT, NUMBERS, lambda x: x.kthvalue(1).values).lower()(
    lambda x, k, dim, keepdim: xla_ops.kthvalue(x, k, dim, keepdims=keepdim)
)


def _bind_median(name: str, median: Callable[..., Any]) -> None:
    fix = Fix(
        name,
        "runs on the host",
        NUMBERS,
        lambda x: (getattr(x, name)(), getattr(x, name)(1).values),
    )
    fix.lower(f"{name}.dim")(lambda x, dim, keepdim: median(x, dim, keepdims=keepdim))

    @fix.lower()
    def of_everything(x: Array) -> Array:
        return median(x.ravel()).values if x.size else jnp.asarray(jnp.nan).astype(x.dtype)


_bind_median("median", xla_ops.median)
_bind_median("nanmedian", xla_ops.nanmedian)

searchsorted = Fix(
    "searchsorted", "runs on the host", NUMBERS, lambda x: torch.searchsorted(x[3].sort()[0], x)
)


@searchsorted.lower("searchsorted.Tensor", "searchsorted.Scalar")
def _searchsorted(
    boundaries: Array, x: Array, int32: bool, right: bool, side: str | None, sorter: Array | None
) -> Array:
    if sorter is not None:
        boundaries = jnp.take_along_axis(boundaries, sorter, -1)
    search = promoted(lambda *arrays: xla_ops.searchsorted(*arrays, right=right or side == "right"))
    return search(boundaries, x).astype(jnp.int32 if int32 else jnp.int64)


Fix(
    "bucketize",
    "runs on the host",
    NUMBERS,
    lambda x: torch.bucketize(x, x[3].sort()[0], right=True),
).lower("bucketize.Tensor", "bucketize.Scalar")(
    lambda x, boundaries, int32, right: _searchsorted(boundaries, x, int32, right, None, None)
)

Fix("isin", "runs on the host", NUMBERS, lambda x: torch.isin(x, x[0])).lower(
    "isin.Tensor_Tensor", "isin.Tensor_Scalar", "isin.Scalar_Tensor"
)(lambda x, candidates, _unique, invert: promoted(xla_ops.isin)(x, candidates) ^ invert)
