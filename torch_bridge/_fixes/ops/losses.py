"""Losses."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import torch
import torch.nn.functional as F
from jax import Array

import xla_ops
from torch_bridge._dispatch.dtypes import FLOATS
from torch_bridge._dispatch.examples import with_gradient
from torch_bridge._dispatch.fix import Fix, Kernel, host_op
from torch_bridge._dispatch.promotion import promoted, widened
from torch_bridge._fixes.arguments import aten, is_half
from torch_bridge._fixes.ops.backward import backward_of
from xla_ops.internal import Reduction, is_exact, reduce_losses, weighted_nll_loss, widen

# By the number that aten gives each.
_REDUCTIONS: tuple[Reduction, ...] = ("none", "mean", "sum")
_IN_16_BITS = "adds 16-bit floats in 16 bits"


def _with_class_weights(x: torch.Tensor) -> torch.Tensor:
    return F.nll_loss(x[2:], x.new_zeros(2, dtype=torch.int64), x[0].detach())


nll_loss = Fix(
    "nll_loss",
    "another class's NaN or infinite weight spoils the loss; unbatched input with weights crashes",
    dtypes=FLOATS,
    example=with_gradient(_with_class_weights),
)


@nll_loss.lower(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def _nll_loss_forward(
    self: Array, target: Array, weight: Array | None, reduction: int, ignore_index: int
) -> tuple[Array, Array]:
    if not is_exact(target.dtype):  # torch_xla takes class numbers as floats too
        target = target.astype(jnp.int32)
    loss, total = weighted_nll_loss(self, target, weight, ignore_index, _REDUCTIONS[reduction])
    return loss, jnp.zeros_like(total) if loss.ndim else total


@nll_loss.lower(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def _nll_loss_backward(
    grad_output: Array,
    self: Array,
    target: Array,
    weight: Array | None,
    reduction: int,
    ignore_index: int,
    _total_weight: Array,
) -> Array:
    def loss(x: Array) -> Array:
        return _nll_loss_forward(x, target, weight, reduction, ignore_index)[0]

    return backward_of(loss)(grad_output, self)


smooth_l1_loss = Fix(
    "smooth_l1_loss",
    f"its gradient loses NaN; {_IN_16_BITS}",
    dtypes=(torch.bfloat16, torch.float32, torch.float64),
    example=with_gradient(
        lambda x: F.smooth_l1_loss(x[0], torch.ones_like(x[0]), reduction="none")
    ),
)


@smooth_l1_loss.lower(aten.smooth_l1_loss.default)
@promoted
def _smooth_l1_loss(self: Array, target: Array, reduction: int, beta: Array) -> Array:
    return xla_ops.smooth_l1_loss(self, target, beta=beta, reduction=_REDUCTIONS[reduction])


@smooth_l1_loss.lower(aten.smooth_l1_loss_backward.default)
def _smooth_l1_loss_backward(
    grad_output: Array, self: Array, target: Array, reduction: int, beta: Array
) -> Array:
    return backward_of(_smooth_l1_loss)(grad_output, self, target, reduction, beta)


huber_loss = host_op(
    "huber_loss",
    dtypes=FLOATS,
    example=with_gradient(lambda x: F.huber_loss(x, x[3].detach().expand(4, 6), "none", 2.0)),
)


@huber_loss.lower(aten.huber_loss.default)
def _huber_loss(self: Array, target: Array, reduction: int, delta: Array) -> Array:
    (x, target, delta), _ = widen(self, target, delta)
    error = jnp.abs(x - target)
    losses = jnp.where(error < delta, error * error / 2, delta * (error - delta / 2))
    return reduce_losses(losses, _REDUCTIONS[reduction], float(losses.size)).astype(self.dtype)


@huber_loss.lower(aten.huber_loss_backward.default)
@widened
def _huber_loss_backward(
    grad_output: Array, self: Array, target: Array, reduction: int, delta: Array
) -> Array:
    error = self - target
    slope = jnp.where(error < -delta, -delta, jnp.where(error > delta, delta, error))
    return slope * grad_output / (error.size if _REDUCTIONS[reduction] == "mean" else 1)


def _of_many(loss: Callable[..., torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    zeros = x[3, 2].expand(200_000)
    return loss(zeros + 0.125, zeros + 1)


mse_loss = Fix("mse_loss", _IN_16_BITS, dtypes=FLOATS, example=lambda x: _of_many(F.mse_loss, x))
binary_cross_entropy = Fix(
    "binary_cross_entropy",
    _IN_16_BITS,
    dtypes=FLOATS,
    example=lambda x: _of_many(F.binary_cross_entropy, x),
)
with_logits = Fix(
    "binary_cross_entropy_with_logits",
    _IN_16_BITS,
    dtypes=FLOATS,
    example=lambda x: _of_many(F.binary_cross_entropy_with_logits, x),
)


@mse_loss.compose(aten.mse_loss.default, when=is_half)
def _mse_loss(
    stock: Kernel, self: torch.Tensor, target: torch.Tensor, reduction: int
) -> torch.Tensor:
    dtype = torch.result_type(self, target)
    return _reduce_in_float32(stock, self.to(dtype), target.to(dtype), reduction)


@binary_cross_entropy.compose(aten.binary_cross_entropy.default, when=is_half)
@with_logits.compose(aten.binary_cross_entropy_with_logits.default, when=is_half)
def _reduce_in_float32(stock: Kernel, *values: Any) -> torch.Tensor:
    *operands, reduction = values
    losses = stock(*operands, _REDUCTIONS.index("none"))
    name = _REDUCTIONS[reduction]
    return losses if name == "none" else getattr(losses.float(), name)().to(losses.dtype)
