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
