"""Clipping gradients. Importing torch_xla replaces `clip_grad_norm_` with its own."""

import math
from collections.abc import Iterable

import torch

from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._graph import groups
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import targets
from xla_ops.internal import gradients

_LARGEST_HALF = torch.finfo(torch.float16).max


def _example(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    weight = x[3].clone().requires_grad_()
    weight.grad = x[2].clone()
    clipping = torch.nn.utils if is_on_xla(x) else torch.nn.utils.clip_grad
    norm = clipping.clip_grad_norm_([weight], 5.0, foreach=True)
    torch.nn.utils.clip_grad_value_([weight], 3.0, foreach=True)
    return norm, weight.grad


clip_grad = Fix(
    "clip_grad",
    "refuses `foreach=True`, and traces several ops for each gradient",
    dtypes=(torch.float32,),
    example=_example,
)


@clip_grad.wrap(targets.HAS_FOREACH)
def _has_foreach(stock: Kernel, device: torch.device) -> bool:
    """Asked only for `foreach=True`, so no default changes."""
    return device.type == "xla" or stock(device)


@clip_grad.wrap("torch.nn.utils.clip_grad_norm_")
def _clip_grad_norm(
    stock: Kernel,
    parameters: torch.Tensor | Iterable[torch.Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> torch.Tensor:
    """The node computes what torch_xla's function does, which serves the CPU too."""
    if foreach:
        clip = torch.nn.utils.clip_grad.clip_grad_norm_
        return clip(parameters, max_norm, norm_type, error_if_nonfinite, foreach)
    parameters = _listed(parameters)
    grads = _plain_gradients(parameters)
    if not grads or error_if_nonfinite or not 0 < float(norm_type) < math.inf:
        return stock(parameters, max_norm, norm_type, error_if_nonfinite, foreach)
    [norm] = _clip(gradients.clip_by_norm, grads, max_norm, float(norm_type))
    return norm


@clip_grad.wrap("torch.nn.utils.clip_grad_value_")
def _clip_grad_value(
    stock: Kernel,
    parameters: torch.Tensor | Iterable[torch.Tensor],
    clip_value: float,
    foreach: bool | None = None,
) -> None:
    parameters = _listed(parameters)
    grads = _plain_gradients(parameters)
    if grads and 0 <= float(clip_value) <= _LARGEST_HALF:
        _clip(gradients.clip_by_value, grads, clip_value)
    else:
        stock(parameters, clip_value, foreach)


def _listed(parameters: torch.Tensor | Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)


def _plain_gradients(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    """The gradients if one node can clip them all, or else none."""
    grads = [grad for parameter in parameters if (grad := parameter.grad) is not None]
    return grads if groups.are_plain(grads) and groups.are_apart(grads) else []


def _clip(fn: Kernel, grads: list[torch.Tensor], limit: float, *order: float) -> list[torch.Tensor]:
    results = groups.update(fn.__name__, fn, grads, [float(limit)], grads, *order)
    torch.autograd.graph.increment_version(grads)
    return results
