"""Vector norms and distances."""

import jax.numpy as jnp
import torch
import torch.nn.functional as F
from jax import Array

import xla_ops
from torch_bridge._bindings.arguments import Dims, DType, aten, axes, cast
from torch_bridge._dispatch.dtypes import FLOATS, WIDE_FLOATS
from torch_bridge._dispatch.examples import INF, with_gradient
from torch_bridge._dispatch.fix import Fix
from xla_ops.internal import cdist_backward, pair_numbers

norm = Fix(
    "norm",
    "squares float16 in float16, and so does `vector_norm`; order inf gives 1",
    dtypes=FLOATS,
    example=lambda x: (torch.linalg.vector_norm(x[2]), aten.norm(x[2], INF)),
)


@norm.lower(aten.linalg_vector_norm.default, static=["ord"])
def _vector_norm(self: Array, ord: float, dim: Dims, keepdim: bool, dtype: DType) -> Array:
    return xla_ops.vector_norm(cast(self, dtype), ord, axes(dim), keepdims=keepdim)


@norm.lower(aten.norm.Scalar, aten.norm.ScalarOpt_dim, aten.norm.ScalarOpt_dim_dtype, static=["p"])
def _norm(
    self: Array, p: float | None, dim: Dims = None, keepdim: bool = False, dtype: DType = None
) -> Array:
    return _vector_norm(self, 2 if p is None else p, dim, keepdim, dtype)


@norm.lower(aten.norm.ScalarOpt_dtype, static=["p"])
def _norm_in_dtype(self: Array, p: float | None, dtype: DType) -> Array:
    return _norm(self, p, dtype=dtype)


cdist = Fix(
    "cdist",
    "fails when batches broadcast",
    on_host=True,
    dtypes=WIDE_FLOATS,
    example=lambda x: [
        with_gradient(lambda x: torch.cdist(x, x + 1, 1.5))(x[2:]),
        with_gradient(lambda x: torch.cdist(x, x.reshape(2, 1, 6) + 1, 1.5))(x[2:]),
    ],
)


@cdist.lower(aten._cdist_forward.default, static=["p"])
def _cdist_forward(x1: Array, x2: Array, p: float, _compute_mode: int | None) -> Array:
    return xla_ops.cdist(x1, x2, p)


@cdist.lower(aten._cdist_backward.default, static=["p"])
def _cdist_backward(grad: Array, x1: Array, x2: Array, p: float, cdist: Array) -> Array:
    return cdist_backward(grad, x1, x2, p, cdist)


pdist = Fix(
    "pdist",
    "order 0 gives inf",
    on_host=True,
    dtypes=WIDE_FLOATS,
    example=lambda x: (F.pdist(x[2:], 0), with_gradient(F.pdist)(x[2:])),
)


@pdist.lower(aten._pdist_forward.default, static=["p"])
def _pdist_forward(self: Array, p: float) -> Array:
    return xla_ops.pdist(self, p)


@pdist.lower(aten._pdist_backward.default, static=["p"])
def _pdist_backward(grad: Array, self: Array, p: float, pdist: Array) -> Array:
    if not grad.size:
        return jnp.zeros_like(self)
    numbers = pair_numbers(len(self))
    both_ways = jnp.minimum(numbers, numbers.T)
    grad, pdist = (v.at[both_ways].get(mode="fill", fill_value=0) for v in (grad, pdist))
    return cdist_backward(grad, self, self, p, pdist)
