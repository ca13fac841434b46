"""Telling apart graphs to which torch_xla would give one hash, and so one compiled program."""

import functools

import jax
import jax.numpy as jnp
import torch

import stablehlo
from torch_bridge._graph import runtime
from torch_bridge._graph.scalars import scalar_on_device


def marker(name: str, device: torch.device) -> torch.Tensor:
    """A tensor whose `name` enters the hash of any graph that it is computed with."""
    seed = scalar_on_device(False, torch.bool, device, "marker")
    with runtime.lazily():
        return runtime.load(name, _module())([seed])[0]


@functools.cache
def _module() -> bytes:
    flag = jax.ShapeDtypeStruct((), bool)
    return stablehlo.lower(jnp.logical_not, flag, platform=runtime.platform()).hlo
