"""Vector norms and distances."""

from typing import Any

import jax.numpy as jnp
import torch
import torch.nn.functional as F
from jax import Array

import xla_ops
from torch_bridge._dispatch.dtypes import FLOATS, WIDE_FLOATS
from torch_bridge._dispatch.examples import INF, with_gradient
from torch_bridge._dispatch.fix import Fix, host_op
from torch_bridge._dispatch.promotion import widened
from torch_bridge._fixes.arguments import Dims, DType, aten, axes, cast, is_floating
from xla_ops.internal import cdist_backward, general_cdist, pair_numbers, widen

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


@cdist.lower(aten._cdist_forward.default)
def _cdist_forward(x1: Array, x2: Array, p: Any, _compute_mode: int | None) -> Array:
    return (general_cdist if isinstance(p, Array) else xla_ops.cdist)(x1, x2, p)


@cdist.lower(aten._cdist_backward.default)
def _cdist_backward(grad: Array, x1: Array, x2: Array, p: Array | float, cdist: Array) -> Array:
    if not grad.size:
        return cdist_backward(jnp.zeros_like(cdist), x1, x2, p, cdist)
    # Under `jacrev` torch passes a batch of gradients but expects one result: the first's.
    grad = grad[(0,) * (grad.ndim - cdist.ndim)]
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


renorm = host_op("renorm", dtypes=FLOATS, example=lambda x: x.renorm(2, 0, 10))


@renorm.lower(aten.renorm.default, static=["p"], when=is_floating)
@widened
def _renorm(self: Array, p: float, dim: int, maxnorm: Array) -> Array:
    norms = _norms_of_slices(self, dim, p)
    return self * jnp.where(norms > maxnorm, maxnorm / (norms + 1e-7), 1)


def _norms_of_slices(x: Array, dim: int, order: float = 2) -> Array:
    others = [axis for axis in range(x.ndim) if axis != dim % x.ndim]
    return xla_ops.vector_norm(x, ord=order, axis=others, keepdims=True)


weight_norm = host_op(
    "weight_norm",
    dtypes=FLOATS,
    example=with_gradient(lambda x: aten._weight_norm(x[2:], x[2:, 3:4])),
)


def _has_a_gain_for_each_slice(v: torch.Tensor, g: torch.Tensor, dim: int) -> bool:
    return g.numel() == v.shape[dim]


@weight_norm.lower(aten._weight_norm_interface.default, when=_has_a_gain_for_each_slice)
def _weight_norm_interface(v: Array, g: Array, dim: int) -> tuple[Array, Array]:
    (v, g), dtype = widen(v, g)
    norms = _norms_of_slices(v, dim)
    return (v * (g.reshape(norms.shape) / norms)).astype(dtype), norms.reshape(g.shape)


@weight_norm.lower(aten._weight_norm_interface_backward.default)
def _weight_norm_interface_backward(
    grad_w: Array, saved_v: Array, saved_g: Array, saved_norms: Array, dim: int
) -> tuple[Array, Array]:
    (grad, v, g, norms), _ = widen(grad_w, saved_v, saved_g, saved_norms)
    others = [axis for axis in range(v.ndim) if axis != dim % v.ndim]
    along = (grad * v).sum(others, keepdims=True)
    g, norms = g.reshape(along.shape), norms.reshape(along.shape)
    grad_v = g / norms * (grad - v * (along / norms / norms))
    return grad_v.astype(saved_v.dtype), (along / norms).reshape(saved_g.shape).astype(
        saved_g.dtype
    )
