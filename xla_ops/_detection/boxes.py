"""Walking over the pixels of boxes, whose sizes are data.

A loop takes each box in tiles of one size, so the work follows the boxes and the program does not.
Images have their channels last.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from xla_ops._promotion import widen

Value = TypeVar("Value")
Shape = tuple[int, ...]

_TILE_ELEMENTS = 2**16
_SHORTEST_SIDE, _LONGEST_SIDE = 8, 128


class Tile(NamedTuple):
    """A part of an image. `rows` and `columns` number its pixels, with -1 for another tile's."""

    corner: tuple[Array, ...]
    rows: Array
    columns: Array

    def read(self, images: Array) -> Array:
        shape = 1, len(self.rows), len(self.columns), images.shape[-1]
        return lax.dynamic_slice(images, self.corner, shape, allow_negative_indices=False)[0]

    def add(self, images: Array, values: Array) -> Array:
        total = (self.read(images) + values)[None]
        return lax.dynamic_update_slice(images, total, self.corner, allow_negative_indices=False)


def over_boxes(wanted: Array, visit: Callable[[Array, Value], Value], value: Value) -> Value:
    """Pass `value` through `visit`, with the number of each box that is `wanted`."""
    _, order = lax.sort((~wanted, lax.iota(np.int32, len(wanted))), num_keys=1)
    count = wanted.sum(dtype=np.int32)
    return lax.fori_loop(np.int32(0), count, lambda turn, value: visit(order[turn], value), value)


def over_tiles(
    shape: Shape,
    image: Array,
    spans: Sequence[tuple[Array, Array]],
    visit: Callable[[Tile, Value], Value],
    value: Value,
) -> Value:
    """Pass `value` through `visit`, with tiles that cover a span of rows and one of columns."""
    side = min(max(math.isqrt(_TILE_ELEMENTS // shape[3]), _SHORTEST_SIDE), _LONGEST_SIDE)
    lengths = shape[1:3]
    sides = [min(side, length) for length in lengths]
    down, across = (
        lax.div(jnp.maximum(end - first, 0) + (side - 1), np.int32(side))
        for (first, end), side in zip(spans, sides, strict=True)
    )

    def along(axis: int, step: Array) -> tuple[Array, Array]:
        wanted = spans[axis][0] + step * sides[axis]
        start = jnp.minimum(wanted, lengths[axis] - sides[axis])
        pixels = start + lax.iota(np.int32, sides[axis])
        return start, jnp.where(pixels < wanted, -1, pixels)

    def turn(number: Array, value: Value) -> Value:
        top, rows = along(0, lax.div(number, across))
        left, columns = along(1, lax.rem(number, across))
        return visit(Tile((image, top, left, jnp.int32(0)), rows, columns), value)

    return lax.fori_loop(np.int32(0), down * across, turn, value)


def channels_last(x: Array, boxes: Array) -> tuple[Array, Array, np.dtype]:
    """Both in the dtype to compute in, with the channels of `x` last, and their common dtype."""
    (x, boxes), dtype = widen(x, boxes)
    return jnp.moveaxis(x, 1, -1), boxes, dtype


def images_of(boxes: Array, count: int) -> tuple[Array, Array]:
    """The image that each box names, and whether there is one."""
    exists = (boxes[:, 0] > -1) & (boxes[:, 0] < count)
    return jnp.where(exists, boxes[:, 0], 0).astype(np.int32), exists


def corners_of(boxes: Array, scale: ArrayLike, dtype: DTypeLike) -> Array:
    """`(top, left, bottom, right)` on the images."""
    scaled = multiplied(boxes[:, 1:], as_held(jnp.asarray(scale, boxes.dtype), dtype))
    left, top, right, bottom = as_held(scaled, dtype).T
    return jnp.stack([top, left, bottom, right])


def multiplied(x: Array, y: Array) -> Array:
    """Rounded before any sum. The CPU plugin fuses the two across a barrier, but not a select."""
    product = x * y
    return jnp.where(product == product, product, jnp.nan)


def divided(x: Array, count: int) -> Array:
    """XLA would multiply by a rounded reciprocal, and so move edges that lie on a pixel's."""
    return x / lax.optimization_barrier(jnp.full_like(x, count))


def as_held(x: Array, dtype: DTypeLike) -> Array:
    """For float16, `x` rounded as the CPU rounds a box's measures. XLA may skip a cast there."""
    if np.dtype(dtype) != np.float16:
        return x
    bits = lax.bitcast_convert_type(x, np.int32)
    rounded = (bits + 0xFFF + ((bits >> 13) & 1)) & ~0x1FFF
    return jnp.where(x == x, lax.bitcast_convert_type(rounded, np.float32), x)
