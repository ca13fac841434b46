"""torch's private API for mixed precision."""

import operator
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler, OptState

# A GradScaler's scale as a tensor. Its `get_scale` would read it back.
scale_of = operator.attrgetter("_scale")


def unscales_as_torch_does(scaler: GradScaler) -> bool:
    """False if it is off, or if a subclass or a library has put in a way of its own."""
    method = getattr(scaler._unscale_grads_, "__func__", None)
    return scaler._enabled and method is GradScaler._unscale_grads_


def may_unscale(scaler: GradScaler, optimizer: Any) -> bool:
    return scaler._per_optimizer_states[id(optimizer)]["stage"] is OptState.READY


def note_unscaled(scaler: GradScaler, optimizer: Any) -> None:
    scaler._per_optimizer_states[id(optimizer)]["stage"] = OptState.UNSCALED


def note_found_inf(scaler: GradScaler, optimizer: Any, found: torch.Tensor) -> dict[Any, Any]:
    by_device = {found.device: found}
    scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"] = by_device
    return by_device


def may_step_fused(scaler: GradScaler, optimizer: Any) -> bool:
    """Whether `scaler.step` would leave unscaling and skipping to the optimizer."""
    stage = scaler._per_optimizer_states[id(optimizer)]["stage"]
    is_fused = getattr(optimizer, "_step_supports_amp_scaling", False)
    return is_fused and stage is not OptState.STEPPED and not hasattr(optimizer, "grad_scale")


def step_fused(scaler: GradScaler, optimizer: Any) -> Any:
    """That step on one device, where torch's would add 0 to a flag and multiply the scale by 1."""
    record, is_scaled = scaler._per_optimizer_states[id(optimizer)], may_unscale(scaler, optimizer)
    if is_scaled:
        scaler._check_inf_per_device(optimizer)
    [optimizer.found_inf] = record["found_inf_per_device"].values()
    optimizer.grad_scale = scale_of(scaler) if is_scaled else None
    try:
        result = optimizer.step()
    finally:
        del optimizer.found_inf, optimizer.grad_scale
    record["stage"] = OptState.STEPPED
    return result
