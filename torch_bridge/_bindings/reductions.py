"""Sums and what is built on them."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

import xla_ops
from torch_bridge._bindings.arguments import Dims, DType, axes, cast, is_half
from torch_bridge._bindings.gradients import correct_gradients
from torch_bridge._bindings.promotion import result_type, widened
from torch_bridge._edges import NAN, with_gradient
from torch_bridge._kernel import Kernel
from torch_bridge._registry import FLOATS, HALVES, INTEGERS, REALS, Fix

_IN_16_BITS = "adds 16-bit floats in 16 bits"


def _sum_in_half(x: torch.Tensor, *options: Any) -> bool:
    return (options[-1] or x.dtype) in HALVES


def _in_half_or_over_everything(x: torch.Tensor, dim: list[int] | None, *options: Any) -> bool:
    return dim == [] or not x.ndim or _sum_in_half(x, *options)


def _is_half_or_0d(x: torch.Tensor, *_: Any) -> bool:
    return is_half(x) or not x.ndim


def _many(x: torch.Tensor) -> torch.Tensor:
    """Large values whose running sum overflows float16, though their total does not."""
    return torch.cat([x[2, :1].expand(256), -x[2, :1].expand(255)])


_SUM_FAULT = f"{_IN_16_BITS}; does not reduce with `dim=[]`; fails on a 0-d tensor with `dim`"
total = Fix("sum", _SUM_FAULT, FLOATS, lambda x: (_many(x * 50).sum(), x[3].sum(dim=[])))
total.lower(when=_sum_in_half)(lambda x, dtype: xla_ops.sum(x, dtype=dtype))
total.lower("sum.dim_IntList", when=_in_half_or_over_everything)(
    lambda x, dim, keepdim, dtype: xla_ops.sum(x, axes(dim), keepdims=keepdim, dtype=dtype)
)

mean = Fix("mean", _SUM_FAULT, FLOATS, lambda x: (_many(x).abs().mean(), x[3].mean(dim=[])))
mean.lower(when=_sum_in_half)(lambda x, dtype: xla_ops.mean(cast(x, dtype)))
mean.lower("mean.dim", when=_in_half_or_over_everything)(
    lambda x, dim, keepdim, dtype: xla_ops.mean(cast(x, dtype), axes(dim), keepdims=keepdim)
)

Fix(
    "nansum",
    "runs on the host, and so does `nanmean`",
    FLOATS,
    lambda x: (x[:, :2].nansum(1), x[:, :2].nanmean(1)),
).lower()(
    lambda x, dim, keepdim, dtype: xla_ops.nansum(x, axes(dim), keepdims=keepdim, dtype=dtype)
)

prod = Fix(
    "prod",
    "does not widen integers; its gradient loses NaN",
    REALS,
    with_gradient(lambda x: x[::3, :2].prod(1)),
)
prod.lower()(lambda x, dtype: xla_ops.prod(x, dtype=dtype))
prod.lower("prod.dim_int")(
    lambda x, dim, keepdim, dtype: xla_ops.prod(x, dim, keepdims=keepdim, dtype=dtype)
)


@prod.around_autograd("prod", "prod.dim_int")
def _with_cpu_gradient(kernel: Kernel, x: torch.Tensor, *dim: Any, **dtype: Any) -> torch.Tensor:
    """With no zero in `x` the CPU's gradient is `result / x`, which is NaN if `x` is not finite."""
    result, x = kernel(x, *dim, **dtype), x.detach()

    def correct(gradient: torch.Tensor) -> torch.Tensor:
        zeros = (x == 0).sum()
        gradient = gradient.masked_fill((zeros == 0) & ~x.isfinite(), NAN)
        return gradient if dim or torch.is_grad_enabled() else gradient.masked_fill(zeros > 1, 0)

    return correct_gradients(result, correct) if x.ndim else result


count = Fix("count_nonzero", "returns the input's dtype", REALS, lambda x: x.count_nonzero(1))
count.lower()(xla_ops.count_nonzero)
count.lower("count_nonzero.dim_IntList")(lambda x, dim: xla_ops.count_nonzero(x, axes(dim)))


def _bind_spread(name: str, spread: Callable[..., Array]) -> Fix:
    def alone(x: Array, dim: Dims, correction: Array | None, keepdim: bool) -> Array:
        return spread(
            x, axes(dim), correction=1 if correction is None else correction, keepdims=keepdim
        )

    def with_mean(
        x: Array, dim: Dims, correction: Array | None, keepdim: bool
    ) -> tuple[Array, Array]:
        return alone(x, dim, correction, keepdim), xla_ops.mean(x, axes(dim), keepdims=keepdim)

    fault = "squares float16 in float16"
    fix = Fix(name, fault, FLOATS, lambda x: getattr(torch, name)(x[2] / 2))
    fix.lower(f"{name}.correction")(alone)
    Fix(f"{name}_mean", fault, FLOATS, lambda x: getattr(torch, f"{name}_mean")(x[2] / 2)).lower(
        f"{name}_mean.correction"
    )(with_mean)
    return fix


_bind_spread("var", xla_ops.var)
std = _bind_spread("std", xla_ops.std)
std.use_torch_autograd("std", "std.dim")
std.lower("std")(lambda x, unbiased: xla_ops.std(x, correction=int(unbiased)))
std.lower("std.dim")(
    lambda x, dim, unbiased, keepdim: xla_ops.std(
        x, axes(dim), correction=int(unbiased), keepdims=keepdim
    )
)

logsumexp = Fix(
    "logsumexp",
    "gives NaN at infinities; fails on integers",
    REALS,
    with_gradient(lambda x: x[:, 2:].logsumexp(1)),
)


@logsumexp.lower()
def _logsumexp(x: Array, dim: Dims, keepdim: bool) -> Array:
    return xla_ops.logsumexp(x.astype(result_type(x, inexact=True)), axes(dim), keepdims=keepdim)


def _bind_softmax(name: str, gradient: Callable[[Array, Array, Dims], Array]) -> None:
    def example(x: torch.Tensor) -> list[torch.Tensor]:
        return [getattr(v, name)(0).flatten()[:2] for v in (x[3, 2].expand(60_000), x[3, 0])]

    fix = Fix(name, f"{_IN_16_BITS}; fails on a 0-d tensor", FLOATS, example)
    fix.lower(f"_{name}", when=_is_half_or_0d)(lambda x, dim, _: getattr(xla_ops, name)(x, dim))

    @fix.lower(f"_{name}_backward_data", when=_is_half_or_0d)
    def backward(grad: Array, output: Array, dim: int, _: DType) -> Array:
        return widened(lambda g, y: gradient(g, y, (dim,) if y.ndim else ()))(grad, output)


_bind_softmax("softmax", lambda g, y, axis: y * (g - (g * y).sum(axis, keepdims=True)))
_bind_softmax("log_softmax", lambda g, y, axis: g - jnp.exp(y) * g.sum(axis, keepdims=True))

Fix(
    "trace", "does not widen integers", (torch.float32, torch.float64, *INTEGERS), torch.trace
).compose()(lambda stock, x: torch.diagonal_copy(x).sum())
