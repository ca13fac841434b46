"""Clipping gradients. Importing torch_xla replaces `clip_grad_norm_` with its own."""

from collections.abc import Iterable

import torch

from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import targets


def _example(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    weight = x[3].clone().requires_grad_()
    weight.grad = x[2].clone()
    clipping = torch.nn.utils if is_on_xla(x) else torch.nn.utils.clip_grad
    norm = clipping.clip_grad_norm_([weight], 5.0, foreach=True)
    torch.nn.utils.clip_grad_value_([weight], 3.0, foreach=True)
    return norm, weight.grad


clip_grad = Fix(
    "clip_grad",
    "refuses `foreach=True`",
    dtypes=(torch.float32,),
    example=_example,
)


@clip_grad.wrap(targets.HAS_FOREACH)
def _has_foreach(stock: Kernel, device: torch.device) -> bool:
    """Asked only for `foreach=True`, so the default stays a loop over the tensors."""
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
    """Other calls stay with torch_xla's function, which serves the CPU too, so the two agree."""
    clip = torch.nn.utils.clip_grad.clip_grad_norm_ if foreach else stock
    return clip(parameters, max_norm, norm_type, error_if_nonfinite, foreach)
