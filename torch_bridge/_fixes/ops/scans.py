"""Running totals and extremes."""

import torch
from jax import Array

import xla_ops
from torch_bridge._dispatch.dtypes import FLOATS
from torch_bridge._dispatch.examples import with_gradient
from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._fixes.arguments import DType, aten, is_real
from torch_bridge._graph.jax_op import jax_op
from xla_ops.internal import cumprod_backward

cumsum = Fix(
    "cumsum",
    "does not widen integers; adds 16-bit floats in 16 bits",
    example=lambda x: x.cumsum(1),
)


@cumsum.lower(aten.cumsum.default)
def _cumsum(self: Array, dim: int, dtype: DType) -> Array:
    return xla_ops.cumsum(self, dim, dtype=dtype)


cumprod = Fix(
    "cumprod",
    "its gradient is quadratic and loses NaN",
    on_host=True,
    example=with_gradient(lambda x: x[::3].cumprod(1)),
)
_first_derivative = jax_op(cumprod_backward)


@cumprod.lower(aten.cumprod.default)
def _cumprod(self: Array, dim: int, dtype: DType) -> Array:
    return xla_ops.cumprod(self, dim, dtype=dtype)


@cumprod.wrap(aten.cumprod_backward.default, key="AutogradXLA")
def _cumprod_backward(
    stock: Kernel, grad: torch.Tensor, input: torch.Tensor, dim: int, output: torch.Tensor
) -> torch.Tensor:
    # As on the CPU, only the slow formula can be differentiated again.
    return (stock if torch.is_grad_enabled() else _first_derivative)(grad, input, dim, output)


logcumsumexp = Fix("logcumsumexp", on_host=True, dtypes=FLOATS, example=lambda x: x.logcumsumexp(1))


@logcumsumexp.lower(aten._logcumsumexp.default, when=is_real)
def _logcumsumexp(self: Array, dim: int) -> Array:
    return xla_ops.logcumsumexp(self, dim)


cummax = Fix("cummax", "drops NaN; a tie keeps the earlier index", example=lambda x: x.cummax(1))


@cummax.lower(aten.cummax.default)
def _cummax(self: Array, dim: int) -> tuple[Array, Array]:
    return xla_ops.cummax(self, axis=dim)


cummin = Fix("cummin", on_host=True, example=lambda x: x.cummin(1))


@cummin.lower(aten.cummin.default)
def _cummin(self: Array, dim: int) -> tuple[Array, Array]:
    return xla_ops.cummin(self, axis=dim)
