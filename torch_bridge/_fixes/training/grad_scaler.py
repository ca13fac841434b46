"""`torch.amp.GradScaler`: unscaling the gradients, and updating the scale."""

import functools
from typing import Any

import torch
from jax import Array

from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._fixes.arguments import aten
from torch_bridge._graph import groups
from torch_bridge._graph.plans import spliced
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import amp, targets
from xla_ops.internal import gradients


def _example(x: torch.Tensor) -> torch.Tensor:
    scale, no_overflow = x[2, :1] * 2e35, x[0, 4:5].clone()
    aten._amp_update_scale_(scale, no_overflow.int(), no_overflow, 4.0, 0.5, 1)
    return scale


grad_scaler = Fix(
    "grad_scaler",
    "the scale can grow to infinity, and just before that it unscales every gradient to 0",
    dtypes=(torch.float32,),
    example=_example,
)


@grad_scaler.wrap(aten._amp_update_scale.default)
def _update_scale(
    self: torch.Tensor,
    growth_tracker: torch.Tensor,
    found_inf: torch.Tensor,
    scale_growth_factor: float,
    scale_backoff_factor: float,
    growth_interval: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    """torch_xla's own kernel also fails to compile under XLA_USE_BF16."""
    factors = scale_growth_factor, scale_backoff_factor
    return _next_scale(self, growth_tracker, found_inf, *factors, growth_interval)


@functools.partial(spliced, static=["interval"])
def _next_scale(
    scale: Array, successes: Array, found: Array, growth: Array, backoff: Array, interval: int
) -> tuple[Array, ...]:
    return tuple(gradients.update_scale([scale, successes, found], [growth, backoff], interval))


@grad_scaler.wrap("torch.amp.GradScaler.unscale_")
def _unscale_in_one_node(stock: Kernel, self: Any, optimizer: Any) -> None:
    grads = _plain_gradients(self, optimizer)
    refused = any(grad.dtype == torch.float16 for grad in grads)
    if not grads or refused or not amp.may_unscale(self, optimizer):
        return stock(self, optimizer)
    [found] = groups.update("unscale", gradients.unscale, [*grads, amp.scale_of(self)], [], grads)
    amp.note_found_inf(self, optimizer, found)
    return amp.note_unscaled(self, optimizer)


@grad_scaler.wrap(targets.FIND_INF)
def _find_inf(stock: Kernel, self: Any, optimizer: Any) -> Any:
    """For a fused optimizer. torch would multiply each gradient by 1."""
    if not (grads := _plain_gradients(self, optimizer)):
        return stock(self, optimizer)
    [found] = groups.update("found_inf", gradients.found_inf, grads, [], [])
    return amp.note_found_inf(self, optimizer, found)


def _plain_gradients(scaler: Any, optimizer: Any) -> list[torch.Tensor]:
    """The gradients if one node can serve them all, or else none."""
    if not (amp.unscales_as_torch_does(scaler) and is_on_xla(scale := amp.scale_of(scaler))):
        return []
    params = (param for group in optimizer.param_groups for param in group["params"])
    grads = [grad for param in params if (grad := param.grad) is not None]
    return grads if groups.are_plain([*grads, scale]) and groups.are_apart(grads) else []


@grad_scaler.wrap(targets.UNSCALE)
def _unscale(
    stock: Kernel, self: Any, optimizer: Any, inv_scale: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    """A huge scale is taken out in two factors."""
    if not is_on_xla(inv_scale):
        return stock(self, optimizer, inv_scale, *args, **kwargs)
    scale = amp.scale_of(self)
    # GradScaler also passes 1, when it only looks for infinities.
    is_huge = (scale > gradients.LARGEST_INVERTIBLE) & (inv_scale < 1)
    found = stock(
        self, optimizer, torch.where(is_huge, (scale / 4).reciprocal(), inv_scale), *args, **kwargs
    )
    rest = torch.where(is_huge, 0.25, 1.0)
    with torch.no_grad():
        for group in optimizer.param_groups:
            for gradient in (p.grad for p in group["params"] if p.grad is not None):
                gradient.mul_(rest.to(gradient.device))
    return found
