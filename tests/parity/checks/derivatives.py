"""Gradients under uneven weights, which show faults that a sum's gradient hides."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ..placement import Place


def uneven_weights(like: torch.Tensor, place: Place) -> torch.Tensor:
    ramp = torch.arange(like.numel()).reshape(like.shape) * 7 % 11 / 4 - 1
    return place(ramp.to(like.dtype))


def differentiate(
    outputs: Any, inputs: list[torch.Tensor], place: Place, *, create_graph: bool = False
) -> list[torch.Tensor]:
    """The gradient for each input, which is zero for one that the outputs do not use."""
    outputs = [o for o in tree_leaves(outputs) if getattr(o, "requires_grad", False)]
    weights = [uneven_weights(output, place) for output in outputs]
    found = torch.autograd.grad(
        outputs, inputs, weights, create_graph=create_graph, allow_unused=True
    )
    return [torch.zeros_like(x) if g is None else g for x, g in zip(inputs, found, strict=True)]
