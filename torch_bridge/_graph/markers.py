"""Telling apart graphs to which torch_xla would give one hash, and so one compiled program."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import torch

import stablehlo
from torch_bridge._graph.scalars import scalar_on_device
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import xla


def marker(name: str, device: torch.device) -> torch.Tensor:
    """A tensor whose `name` enters the hash of any graph that it is computed with."""
    seed = scalar_on_device(False, torch.bool, device, "marker")
    with xla.lazily():
        return xla.load(name, _module())([seed])[0]


def wiring_markers(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """One marker named after the graph of `tensors`, or none if they are all computed."""
    pending = xla.pending(list(filter(is_on_xla, tensors)))
    if not pending:
        return []
    return [marker(f"wiring_{xla.graph_digest(pending)}", pending[0].device)]


def compute_as_wired(tensors: Sequence[torch.Tensor]) -> None:
    """Compute `tensors` now, with no risk of another graph's program."""
    if markers := wiring_markers(tensors):
        xla.compute([*filter(is_on_xla, tensors), *markers], wait=True)


@functools.cache
def _module() -> bytes:
    flag = jax.ShapeDtypeStruct((), bool)
    return stablehlo.lower(jnp.logical_not, flag, platform=xla.platform()).hlo
