"""Sums and what is built on them."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

import xla_ops
from torch_bridge._dispatch.dtypes import FLOATS, HALVES, INTEGERS
from torch_bridge._dispatch.examples import NAN, with_gradient
from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._dispatch.kernels import torch_autograd
from torch_bridge._dispatch.promotion import result_type, widened
from torch_bridge._fixes.arguments import Dims, DType, aten, axes, cast, is_half
from torch_bridge._fixes.ops.backward import correct_gradients

_IN_16_BITS = "adds 16-bit floats in 16 bits"
_SUM_FAULT = f"{_IN_16_BITS}; does not reduce with `dim=[]`; fails on a 0-d tensor with `dim`"
_SQUARES_FAULT = "squares float16 in float16"


def _sums_in_half(self: torch.Tensor, dtype: torch.dtype | None) -> bool:
    return (dtype or self.dtype) in HALVES


def _is_half_or_whole(self: torch.Tensor, dim: list[int] | None, dtype: torch.dtype | None) -> bool:
    return dim == [] or not self.ndim or _sums_in_half(self, dtype)


def _many(x: torch.Tensor) -> torch.Tensor:
    """Large values whose running sum overflows float16, though their total does not."""
    return torch.cat([x[2, :1].expand(256), -x[2, :1].expand(255)])


sum_ = Fix(
    "sum", _SUM_FAULT, dtypes=FLOATS, example=lambda x: (_many(x * 50).sum(), x[3].sum(dim=[]))
)


@sum_.lower(aten.sum.default, when=_sums_in_half)
def _sum(self: Array, dtype: DType) -> Array:
    return xla_ops.sum(self, dtype=dtype)


@sum_.lower(aten.sum.dim_IntList, when=_is_half_or_whole)
def _sum_dim(self: Array, dim: Dims, keepdim: bool, dtype: DType) -> Array:
    return xla_ops.sum(self, axes(dim), keepdims=keepdim, dtype=dtype)


mean = Fix(
    "mean",
    f"{_SUM_FAULT}; fails on complex",
    dtypes=FLOATS,
    example=lambda x: (_many(x).abs().mean(), x[3].mean(dim=[])),
)


def _is_half_or_complex(self: torch.Tensor, dtype: torch.dtype | None) -> bool:
    return _sums_in_half(self, dtype) or (dtype or self.dtype).is_complex


def _is_half_whole_or_complex(
    self: torch.Tensor, dim: list[int] | None, dtype: torch.dtype | None
) -> bool:
    return _is_half_or_whole(self, dim, dtype) or _is_half_or_complex(self, dtype)


@mean.lower(aten.mean.default, when=_is_half_or_complex)
def _mean(self: Array, dtype: DType) -> Array:
    return xla_ops.mean(cast(self, dtype))


@mean.lower(aten.mean.dim, when=_is_half_whole_or_complex)
def _mean_dim(self: Array, dim: Dims, keepdim: bool, dtype: DType) -> Array:
    return xla_ops.mean(cast(self, dtype), axes(dim), keepdims=keepdim)


nansum = Fix(
    "nansum",
    on_host=True,
    dtypes=FLOATS,
    example=lambda x: (x[:, :2].nansum(1), x[:, :2].nanmean(1)),
)


@nansum.lower(aten.nansum.default)
def _nansum(self: Array, dim: Dims, keepdim: bool, dtype: DType) -> Array:
    return xla_ops.nansum(self, axes(dim), keepdims=keepdim, dtype=dtype)


prod = Fix(
    "prod",
    "does not widen integers; its gradient loses NaN",
    example=with_gradient(lambda x: x[::3, :2].prod(1)),
)


@prod.lower(aten.prod.default)
def _prod(self: Array, dtype: DType) -> Array:
    return xla_ops.prod(self, dtype=dtype)


@prod.lower(aten.prod.dim_int)
def _prod_dim(self: Array, dim: int, keepdim: bool, dtype: DType) -> Array:
    return xla_ops.prod(self, dim, keepdims=keepdim, dtype=dtype)


@prod.wrap(aten.prod.default, aten.prod.dim_int, key="AutogradXLA")
def _prod_with_cpu_gradient(stock: Kernel, self: torch.Tensor, *options: Any) -> torch.Tensor:
    """With no zero in `x` the CPU's gradient is `result / x`, which is NaN if `x` is not finite."""
    result, x = stock(self, *options), self.detach()
    *dim, _dtype = options

    def correct(gradient: torch.Tensor) -> torch.Tensor:
        zeros = (x == 0).sum()
        gradient = gradient.masked_fill((zeros == 0) & ~x.isfinite(), NAN)
        return gradient if dim or torch.is_grad_enabled() else gradient.masked_fill(zeros > 1, 0)

    return correct_gradients(result, correct) if x.ndim else result


count_nonzero = Fix(
    "count_nonzero", "returns the input's dtype", example=lambda x: x.count_nonzero(1)
)


@count_nonzero.lower(aten.count_nonzero.default, aten.count_nonzero.dim_IntList)
def _count_nonzero(self: Array, dim: int | Dims) -> Array:
    return xla_ops.count_nonzero(self, dim if isinstance(dim, int) else axes(dim))


var = Fix("var", _SQUARES_FAULT, dtypes=FLOATS, example=lambda x: torch.var(x[2] / 2))


@var.lower(aten.var.correction)
def _var(self: Array, dim: Dims, correction: Array | None, keepdim: bool) -> Array:
    return xla_ops.var(
        self, axes(dim), correction=1 if correction is None else correction, keepdims=keepdim
    )


var_mean = Fix(
    "var_mean", _SQUARES_FAULT, dtypes=FLOATS, example=lambda x: torch.var_mean(x[2] / 2)
)


@var_mean.lower(aten.var_mean.correction)
def _var_mean(
    self: Array, dim: Dims, correction: Array | None, keepdim: bool
) -> tuple[Array, Array]:
    return _var(self, dim, correction, keepdim), _mean_dim(self, dim, keepdim, None)


std = Fix("std", _SQUARES_FAULT, dtypes=FLOATS, example=lambda x: torch.std(x[2] / 2))
std.wrap(aten.std.default, aten.std.dim, key="AutogradXLA")(torch_autograd)


@std.lower(aten.std.correction)
def _std(self: Array, dim: Dims, correction: Array | None, keepdim: bool) -> Array:
    return xla_ops.std(
        self, axes(dim), correction=1 if correction is None else correction, keepdims=keepdim
    )


std_mean = Fix(
    "std_mean", _SQUARES_FAULT, dtypes=FLOATS, example=lambda x: torch.std_mean(x[2] / 2)
)


@std_mean.lower(aten.std_mean.correction)
def _std_mean(
    self: Array, dim: Dims, correction: Array | None, keepdim: bool
) -> tuple[Array, Array]:
    return _std(self, dim, correction, keepdim), _mean_dim(self, dim, keepdim, None)


logsumexp = Fix(
    "logsumexp",
    "gives NaN at infinities; fails on integers",
    example=with_gradient(lambda x: x[:, 2:].logsumexp(1)),
)


@logsumexp.lower(aten.logsumexp.default)
def _logsumexp(self: Array, dim: Dims, keepdim: bool) -> Array:
    x = self.astype(result_type(self, inexact=True))
    return xla_ops.logsumexp(x, axes(dim), keepdims=keepdim)


def _is_half_or_0d(x: torch.Tensor, /) -> bool:
    return is_half(x) or not x.ndim


def _long_and_0d(op: Callable[..., torch.Tensor], x: torch.Tensor) -> list[torch.Tensor]:
    return [op(v, 0).flatten()[:2] for v in (x[3, 2].expand(60_000), x[3, 0])]


_SOFTMAX_FAULT = f"{_IN_16_BITS}; fails on a 0-d tensor"
softmax = Fix(
    "softmax", _SOFTMAX_FAULT, dtypes=FLOATS, example=lambda x: _long_and_0d(torch.softmax, x)
)


@softmax.lower(aten._softmax.default, when=_is_half_or_0d)
def _softmax(self: Array, dim: int, _half_to_float: bool) -> Array:
    return xla_ops.softmax(self, dim)


@softmax.lower(aten._softmax_backward_data.default, when=_is_half_or_0d)
@widened
def _softmax_backward(grad_output: Array, output: Array, dim: int, _input_dtype: DType) -> Array:
    total = (grad_output * output).sum(dim if output.ndim else (), keepdims=True)
    return output * (grad_output - total)


log_softmax = Fix(
    "log_softmax",
    _SOFTMAX_FAULT,
    dtypes=FLOATS,
    example=lambda x: _long_and_0d(torch.log_softmax, x),
)


@log_softmax.lower(aten._log_softmax.default, when=_is_half_or_0d)
def _log_softmax(self: Array, dim: int, _half_to_float: bool) -> Array:
    return xla_ops.log_softmax(self, dim)


@log_softmax.lower(aten._log_softmax_backward_data.default, when=_is_half_or_0d)
@widened
def _log_softmax_backward(
    grad_output: Array, output: Array, dim: int, _input_dtype: DType
) -> Array:
    total = grad_output.sum(dim if output.ndim else (), keepdims=True)
    return grad_output - jnp.exp(output) * total


trace = Fix(
    "trace",
    "does not widen integers",
    dtypes=(torch.float32, torch.float64, *INTEGERS),
    example=torch.trace,
)


@trace.compose(aten.trace.default)
def _trace(self: torch.Tensor) -> torch.Tensor:
    return torch.diagonal_copy(self).sum()
