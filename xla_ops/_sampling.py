"""Sampling an image or a volume at the places that a grid names."""

import functools
import itertools
import math
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from xla_ops._jit import jitted
from xla_ops._promotion import widen
from xla_ops._resizing import cubic_weights

Interpolation = Literal["bilinear", "nearest", "bicubic"]
Padding = Literal["zeros", "border", "reflection"]
# A coordinate along one axis, and its weight.
_Tap = tuple[Array, Array]


@jitted
def grid_sample(
    x: ArrayLike,
    grid: ArrayLike,
    *,
    mode: Interpolation = "bilinear",
    padding_mode: Padding = "zeros",
    align_corners: bool = False,
) -> Array:
    """The values of `x` at the places in `grid`, where -1 and 1 are its edges.

    Args:
        x: Images `(batch, channels, height, width)`, or volumes with a depth before the height.
        grid: `(batch, ..., 2)` for images and `(batch, ..., 3)` for volumes. The last axis holds
            the coordinates, that of the width first.
        mode: "bilinear", "nearest" or "bicubic".
        padding_mode: What lies beyond the edges: "zeros", "border" or "reflection".
        align_corners: Whether -1 and 1 are the centres of the outer pixels, not their outer sides.

    Returns:
        An array of shape `(batch, channels, ...)`, with the grid's middle axes.

    >>> grid_sample(jnp.array([[[[2.0, 4.0]]]]), jnp.array([[[0.0, 0.0], [1.0, 0.0]]])).tolist()
    [[[3.0, 2.0]]]
    """
    if mode not in get_args(Interpolation) or padding_mode not in get_args(Padding):
        raise ValueError(
            f"grid_sample takes a mode from {get_args(Interpolation)} and a padding_mode from "
            f"{get_args(Padding)}, got {mode!r} and {padding_mode!r}"
        )
    (x, grid), dtype = widen(x, grid, inexact=True)
    if x.ndim < 3 or grid.ndim < 2 or (len(grid), grid.shape[-1]) != (len(x), x.ndim - 2):
        raise ValueError(
            "grid_sample needs a grid with the batch of x and a coordinate for each of its axes "
            f"after the channels, got x {x.shape} and grid {grid.shape}"
        )
    sizes = x.shape[2:]
    taps = [
        _taps(grid[..., -1 - axis], size, mode, padding_mode, align_corners)
        for axis, size in enumerate(sizes)
    ]
    # With the channels last, each gather takes a whole row.
    rows = x.reshape(*x.shape[:2], math.prod(sizes)).mT
    terms = (_term(rows, sizes, corner) for corner in itertools.product(*taps))
    return jnp.moveaxis(functools.reduce(jnp.add, terms), -1, 1).astype(dtype)


def _term(rows: Array, sizes: tuple[int, ...], corner: tuple[_Tap, ...]) -> Array:
    index, inside, weight = jnp.int32(0), jnp.bool_(True), jnp.ones((), rows.dtype)
    for (place, share), size in zip(corner, sizes, strict=True):
        within = (place >= 0) & (place <= size - 1)
        index = index * size + jnp.where(within, place, 0).astype(np.int32)
        inside, weight = inside & within, weight * share
    taken = jax.vmap(functools.partial(jnp.take, axis=0, mode="clip"))(rows, index)
    return jnp.where(inside[..., None], taken, 0) * jnp.expand_dims(weight, -1)


def _taps(
    grid: Array, size: int, mode: Interpolation, padding: Padding, align_corners: bool
) -> list[_Tap]:
    place = (grid + 1) * ((size - 1) / 2) if align_corners else (grid + 1) * (size / 2) - 0.5
    bounded = functools.partial(_bounded, size=size, padding=padding, align_corners=align_corners)
    if mode == "nearest":
        return [(jnp.round(bounded(place)), jnp.ones_like(place))]
    # The barrier keeps XLA from rounding `place` one way for the pixel and another for its weight.
    place = jax.lax.optimization_barrier(place if mode == "bicubic" else bounded(place))
    left = jnp.floor(place)
    if mode == "bilinear":
        return [(left, 1 - (place - left)), (left + 1, place - left)]
    weights = cubic_weights(place - left)
    return [(bounded(left + offset), weight) for offset, weight in enumerate(weights, -1)]


def _bounded(place: Array, size: int, padding: Padding, align_corners: bool) -> Array:
    if padding == "zeros":
        return place
    if padding == "reflection" and size > 1:
        low, span = (0, size - 1) if align_corners else (-0.5, size)
        distance = jnp.where(place < low, low - place, place - low)
        rest = distance - jnp.floor(distance / (2 * span)) * (2 * span)
        place = jnp.where(rest > span, 2 * span - rest, rest) + low
    # On the edge itself the gradient is 0, and NaN counts as the first pixel.
    return jnp.where(place > 0, jnp.where(place < size - 1, place, size - 1), 0)
