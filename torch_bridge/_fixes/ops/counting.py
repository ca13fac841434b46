"""Ops that count, or that repeat by counts, whose results have a fixed shape."""

import math

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_bridge._dispatch.dtypes import INTEGERS, WIDE_FLOATS
from torch_bridge._dispatch.examples import longs
from torch_bridge._dispatch.fix import Kernel, host_op
from torch_bridge._fixes.arguments import aten
from torch_bridge._graph.plans import spliced
from torch_bridge._graph.splice import is_downcasting
from xla_ops.internal import counting

histc = host_op(
    "histc",
    dtypes=WIDE_FLOATS,
    beyond_cpu=INTEGERS,  # as on CUDA, which transformers expects of any accelerator
    example=lambda x: (x.histc(4, -3, 6), x[3].histc(3)),
)


def _counts_exactly(self: torch.Tensor) -> bool:
    """In 16 bits the CPU rounds the bin and the count. XLA_USE_BF16 would round the bounds."""
    is_wide = self.dtype in WIDE_FLOATS and not is_downcasting()
    return (is_wide or self.dtype in INTEGERS) and self.numel() > 0


histc.lower(aten.histc.default, when=_counts_exactly)(counting.histc)


@histc.wrap(aten.histc.default)
def _histc(stock: Kernel, self: torch.Tensor, bins: int, min: float, max: float) -> torch.Tensor:
    """The bounds often follow the data, so they are traced, and checked on each call."""
    if not -math.inf < min <= max < math.inf:
        raise RuntimeError(f"torch.histc needs finite bounds with min <= max, got [{min}, {max}]")
    if self.dtype in INTEGERS:
        min, max = int(min), int(max)
    return stock(self, bins, min, max)


mode = host_op("mode", dtypes=(*INTEGERS, torch.bool), example=lambda x: x.mode().values)


def _is_exact(self: torch.Tensor) -> bool:
    """With a NaN, the CPU's answer depends on the steps that its sort happens to take."""
    return not self.is_floating_point() and self.numel() > 0


mode.lower(aten.mode.default, when=_is_exact)(counting.mode)

nonzero_static = host_op("nonzero_static", example=lambda x: x.nonzero_static(size=23))


@nonzero_static.lower(aten.nonzero_static.default)
def _nonzero_static(self: Array, size: int, fill_value: Array) -> Array:
    if not (self.ndim and self.size):
        return jnp.full((size, self.ndim), fill_value, np.int64)
    found = self.ravel() != 0
    places = compacted(lax.iota(np.int32, self.size), found, size)
    coordinates = jnp.stack(jnp.unravel_index(places, self.shape), 1).astype(np.int64)
    return jnp.where(jnp.arange(size)[:, None] < found.sum(), coordinates, fill_value)


def compacted(line: Array, kept: Array, size: int) -> Array:
    """The elements of `line` that are `kept`, cut or padded with zeros to `size`."""
    slots = jnp.where(kept, jnp.cumsum(kept, dtype=np.int32) - 1, size)
    return jnp.zeros(size, line.dtype).at[slots].set(line, mode="drop")


repeat_interleave = host_op(
    "repeat_interleave",
    example=lambda x: x.repeat_interleave(longs(x, 2, 0, 1, 1), 0, output_size=4),
)


# Intercepted, because the CPU would check made-up counts against `output_size`.
@repeat_interleave.wrap(aten.repeat_interleave.Tensor)
def _repeat_interleave(
    stock: Kernel, repeats: torch.Tensor, output_size: int | None
) -> torch.Tensor:
    is_sound = repeats.ndim == 1 and repeats.dtype in (torch.int32, torch.int64)
    if type(output_size) is not int or output_size < 0 or not is_sound or not len(repeats):
        return stock(repeats, output_size)
    return _repeated_places(repeats, output_size)


def _places(repeats: Array, size: int) -> Array:
    ends = jnp.cumsum(repeats, dtype=np.int32)[:-1]
    return jnp.cumsum(jnp.zeros(size, np.int32).at[ends].add(1, mode="drop"), dtype=repeats.dtype)


_repeated_places = spliced(_places, static=["size"])
