"""Losses."""

from typing import Any

import jax.numpy as jnp
import torch
import torch.nn.functional as F
from jax import Array

import xla_ops
from torch_bridge._bindings.arguments import is_half
from torch_bridge._bindings.gradients import backward_of
from torch_bridge._bindings.promotion import promoted
from torch_bridge._edges import with_gradient
from torch_bridge._kernel import Kernel
from torch_bridge._registry import FLOATS, Fix
from xla_ops._losses import Reduction, weighted_nll_loss

# By the number that aten gives each.
_REDUCTIONS: tuple[Reduction, ...] = ("none", "mean", "sum")


def _with_class_weights(x: torch.Tensor) -> torch.Tensor:
    return F.nll_loss(x[2:], x.new_zeros(2, dtype=torch.int64), x[0].detach())


nll_loss = Fix(
    "nll_loss",
    "another class's NaN or infinite weight spoils the loss; unbatched input with weights crashes",
    FLOATS,
    with_gradient(_with_class_weights),
)


@nll_loss.lower("nll_loss_forward", "nll_loss2d_forward")
def _nll_loss(
    x: Array, target: Array, weight: Array | None, reduction: int, ignore_index: int
) -> tuple[Array, Array]:
    loss, total = weighted_nll_loss(x, target, weight, ignore_index, _REDUCTIONS[reduction])
    return loss, jnp.zeros_like(total) if loss.ndim else total


@nll_loss.lower("nll_loss_backward", "nll_loss2d_backward")
def _nll_loss_backward(grad: Array, x: Array, *options: Any) -> Array:
    return backward_of(lambda x: _nll_loss(x, *options[:-1])[0])(grad, x)


smooth_l1 = Fix(
    "smooth_l1_loss",
    "its gradient loses NaN; adds 16-bit floats in 16 bits",
    (torch.bfloat16, torch.float32, torch.float64),
    with_gradient(lambda x: F.smooth_l1_loss(x[0], torch.ones_like(x[0]), reduction="none")),
)


@smooth_l1.lower()
@promoted
def _smooth_l1(x: Array, target: Array, reduction: int, beta: Array) -> Array:
    return xla_ops.smooth_l1_loss(x, target, beta=beta, reduction=_REDUCTIONS[reduction])


smooth_l1.lower("smooth_l1_loss_backward")(backward_of(_smooth_l1))


def _reduce_apart(stock: Kernel, *values: Any) -> torch.Tensor:
    """Take the losses unreduced, and leave the rest to `sum` and `mean` in float32."""
    losses = stock(*values[:-1], _REDUCTIONS.index("none"))
    reduction = _REDUCTIONS[values[-1]]
    return losses if reduction == "none" else getattr(losses.float(), reduction)().to(losses.dtype)


def _bind_reduction(name: str) -> None:
    def example(x: torch.Tensor) -> torch.Tensor:
        zeros = x[3, 2].expand(200_000)
        return getattr(F, name)(zeros + 0.125, zeros + 1)

    Fix(name, "adds 16-bit floats in 16 bits", FLOATS, example).compose(when=is_half)(_reduce_apart)


for _name in ("mse_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits"):
    _bind_reduction(_name)
