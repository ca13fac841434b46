"""Vector norms and distances."""

import jax.numpy as jnp
import torch
import torch.nn.functional as F
from jax import Array

import xla_ops
from torch_bridge._bindings.arguments import Dims, DType, axes, cast
from torch_bridge._edges import INF, with_gradient
from torch_bridge._registry import FLOATS, Fix
from xla_ops._norms import cdist_backward, pair_numbers

_WIDE = (torch.float32, torch.float64)

norm = Fix(
    "norm",
    "squares float16 in float16, and so does `vector_norm`; order inf gives 1",
    FLOATS,
    lambda x: (torch.linalg.vector_norm(x[2]), torch.ops.aten.norm(x[2], INF)),
)


@norm.lower("linalg_vector_norm", static=["ord"])
@norm.lower("norm.Scalar", "norm.ScalarOpt_dim", "norm.ScalarOpt_dim_dtype", static=["p"])
def _norm(
    x: Array, order: float | None, dim: Dims = None, keepdim: bool = False, dtype: DType = None
) -> Array:
    order = 2 if order is None else order
    return xla_ops.vector_norm(cast(x, dtype), order, axes(dim), keepdims=keepdim)


norm.lower("norm.ScalarOpt_dtype", static=["p"])(lambda x, p, dtype: _norm(x, p, dtype=dtype))

cdist = Fix(
    "cdist",
    "fails when batches broadcast; its gradient runs on the host",
    _WIDE,
    with_gradient(lambda x: torch.cdist(x[2:], x[2:].reshape(2, 1, 6) + 1, 1.5)),
)
cdist.lower("_cdist_forward", static=["p"])(lambda x, y, p, _mode: xla_ops.cdist(x, y, p))
cdist.lower("_cdist_backward", static=["p"])(cdist_backward)

pdist = Fix(
    "pdist",
    "order 0 gives inf; its gradient runs on the host",
    _WIDE,
    lambda x: (F.pdist(x[2:], 0), with_gradient(F.pdist)(x[2:])),
)
pdist.lower("_pdist_forward", static=["p"])(xla_ops.pdist)


@pdist.lower("_pdist_backward", static=["p"])
def _pdist_backward(grad: Array, x: Array, p: float, distances: Array) -> Array:
    if not grad.size:
        return jnp.zeros_like(x)
    numbers = pair_numbers(len(x))
    both_ways = jnp.minimum(numbers, numbers.T)
    grad, distances = (v.at[both_ways].get(mode="fill", fill_value=0) for v in (grad, distances))
    return cdist_backward(grad, x, x, p, distances)
