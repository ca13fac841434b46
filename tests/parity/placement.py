"""The places that a trial's tensors can be put in."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

Place = Callable[[torch.Tensor], torch.Tensor]


def unmoved(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def strided(tensor: torch.Tensor) -> torch.Tensor:
    """The same values with gaps between them, which sends the CPU down its scalar loops."""
    return torch.stack([tensor, tensor], dim=-1)[..., 0]


def in_float64(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


def device_of(place: Place) -> torch.device:
    return place(torch.zeros(())).device


def placed(tree: Any, place: Place) -> Any:
    """`tree` with a placed copy of each tensor, so that no run can change another's input."""
    return tree_map_only(torch.Tensor, lambda tensor: place(tensor.detach().clone()), tree)


def on_host(tree: Any) -> list[Any]:
    """The leaves of `tree`, with each tensor dense and on the CPU."""
    return [x.detach().cpu().to_dense() if torch.is_tensor(x) else x for x in tree_leaves(tree)]


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]


def is_float_tensor(leaf: Any) -> bool:
    return torch.is_tensor(leaf) and leaf.is_floating_point()
