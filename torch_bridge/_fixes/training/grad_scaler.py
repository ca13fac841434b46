"""The scale of `torch.amp.GradScaler`."""

from typing import Any

import torch

from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._fixes.arguments import aten
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import amp, targets

# The reciprocal of a larger float32 is subnormal, which the device takes for 0.
_LARGEST_INVERTIBLE = 2.0**126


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
    overflowed, successes = torch.view_copy(found_inf, []) != 0, growth_tracker + 1
    is_due, grown = torch.view_copy(successes, []) == growth_interval, self * scale_growth_factor
    scale = torch.where(is_due & grown.isfinite(), grown, self)
    return (
        torch.where(overflowed, self * scale_backoff_factor, scale),
        successes.masked_fill(overflowed | is_due, 0),
    )


@grad_scaler.wrap(targets.UNSCALE)
def _unscale(
    stock: Kernel, self: Any, optimizer: Any, inv_scale: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    """A huge scale is taken out in two factors."""
    if not is_on_xla(inv_scale):
        return stock(self, optimizer, inv_scale, *args, **kwargs)
    scale = amp.scale_of(self)
    # GradScaler also passes 1, when it only looks for infinities.
    is_huge = (scale > _LARGEST_INVERTIBLE) & (inv_scale < 1)
    found = stock(
        self, optimizer, torch.where(is_huge, (scale / 4).reciprocal(), inv_scale), *args, **kwargs
    )
    rest = torch.where(is_huge, 0.25, 1.0)
    with torch.no_grad():
        for group in optimizer.param_groups:
            for gradient in (p.grad for p in group["params"] if p.grad is not None):
                gradient.mul_(rest.to(gradient.device))
    return found
