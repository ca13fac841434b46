"""The largest pixel in each bin of a box, whose corners are rounded to pixels."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xla_ops._detection.boxes import (
    Shape,
    Tile,
    as_held,
    channels_last,
    corners_of,
    divided,
    images_of,
    over_boxes,
    over_tiles,
)

# The CPU starts each maximum from here, in float64 too.
_LOWEST = np.finfo(np.float32).min
# Corners up to here can be subtracted in int32.
_FURTHEST = 2**29
# A place after all others. Beside `_LOWEST` it loses to the -1 that each search starts from.
_NOWHERE = np.iinfo(np.int32).max
# Values, and where in its image each lies.
_Best = tuple[Array, Array]


def roi_pool(x: Array, rois: Array, scale: Array, bins: Shape) -> _Best:
    """The maxima, which pass over NaN, and the first place of each, or -1. An empty bin gives 0."""
    images, rois, dtype = channels_last(x, rois)
    batch, height, width, channels = images.shape
    shape = len(rois), *bins, channels
    nothing = jnp.full(shape, _LOWEST, images.dtype), jnp.full(shape, -1, np.int32)
    if not (nothing[0].size and x.size):
        shape = len(rois), channels, *bins
        return jnp.zeros(shape, x.dtype), jnp.full(shape, -1, np.int32)
    image, is_sound = images_of(rois, batch)
    corners = corners_of(rois, scale, dtype)
    is_sound &= jnp.isfinite(corners).all(0)
    top, left, bottom, right = _nearest(jnp.where(is_sound, corners, 0))
    tops, bottoms = _bins(top, bottom, bins[0], height, dtype)
    lefts, rights = _bins(left, right, bins[1], width, dtype)

    def write(box: Array, found: _Best) -> _Best:
        down, across = (tops[box], bottoms[box]), (lefts[box], rights[box])

        def search(tile: Tile, best: _Best) -> _Best:
            places = (tile.rows[:, None] * width + tile.columns)[..., None]
            by_rows = _best_in_bins((tile.read(images), places), tile.rows, *down)
            return _better(best, _best_in_bins(by_rows, tile.columns, *across))

        spans = [(starts[0], ends[-1]) for starts, ends in (down, across)]
        start = nothing[0][0], nothing[1][0]
        values, places = over_tiles(images.shape, image[box], spans, search, start)
        put = lax.dynamic_update_index_in_dim
        return put(found[0], values, box, 0), put(found[1], places, box, 0)

    values, places = over_boxes(is_sound, write, nothing)
    has_pixels = (bottoms > tops)[:, :, None] & (rights > lefts)[:, None] & is_sound[:, None, None]
    values = jnp.where(has_pixels[..., None], values, 0)
    return jnp.moveaxis(values, -1, 1).astype(x.dtype), jnp.moveaxis(places, -1, 1)


def roi_pool_backward(grad: Array, rois: Array, places: Array, shape: Shape) -> Array:
    """The gradient of images of `shape`, from the `places` that `roi_pool` gave."""
    shares, rois, _ = channels_last(grad, rois)
    batch, channels, height, width = shape
    zeros = jnp.zeros((batch, height, width, channels), shares.dtype)
    if not (zeros.size and grad.size):
        return jnp.zeros(shape, grad.dtype)
    image, _ = images_of(rois, batch)
    places = jnp.moveaxis(places, 1, -1)

    def spread(box: Array, images: Array) -> Array:
        share, is_found = shares[box][:, :, None], places[box] >= 0
        rows, columns = lax.div(places[box], np.int32(width)), lax.rem(places[box], np.int32(width))

        def add(tile: Tile, images: Array) -> Array:
            # Bins that share their rows, and whose maxima share a column, have the same maximum.
            hits = is_found[:, :, None] & (columns[:, :, None] == tile.columns[:, None])
            sums = jnp.where(hits, share, 0).sum(1, keepdims=True)
            row = jnp.where(hits, rows[:, :, None], 0).max(1, keepdims=True)
            return tile.add(images, jnp.where(row == tile.rows[:, None, None], sums, 0).sum(0))

        spans = [
            (part.min(where=is_found, initial=height + width), part.max() + 1)
            for part in (rows, columns)
        ]
        return over_tiles(images.shape, image[box], spans, add, images)

    images = over_boxes((places >= 0).any((1, 2, 3)), spread, zeros)
    return jnp.moveaxis(images, -1, 1).astype(grad.dtype)


def _nearest(x: Array) -> Array:
    """Halves go away from zero."""
    x = x.clip(-_FURTHEST, _FURTHEST)
    whole = x.astype(np.int32)
    return whole + (x - whole >= 0.5) - (x - whole <= -0.5)


def _bins(first: Array, last: Array, count: int, length: int, dtype: np.dtype) -> _Best:
    """Where each bin of each box starts and ends along an axis, with the CPU's roundings."""
    size = jnp.maximum(last - first + 1, 1).astype(jnp.promote_types(dtype, np.float32))
    bin_size = as_held(divided(as_held(size, dtype), count), dtype)
    edges = as_held(lax.iota(np.int32, count + 1) * bin_size[:, None], dtype)
    starts, ends = (
        (part.astype(np.int32) + first[:, None]).clip(0, length)
        for part in (jnp.floor(edges[:, :-1]), jnp.ceil(edges[:, 1:]))
    )
    return starts, ends


def _best_in_bins(best: _Best, pixels: Array, starts: Array, ends: Array) -> _Best:
    """Replaces the first axis by that of the bins, and swaps it with the second."""
    values, places = best
    inside = (pixels >= starts[:, None]) & (pixels < ends[:, None])
    counts = inside[..., None, None] & (values > _LOWEST)
    largest = jnp.where(counts, values, _LOWEST).max(1)
    first = jnp.where(counts & (values == largest[:, None]), places, _NOWHERE).min(1)
    return largest.swapaxes(0, 1), first.swapaxes(0, 1)


def _better(one: _Best, other: _Best) -> _Best:
    wins = (one[0] > other[0]) | ((one[0] == other[0]) & (one[1] < other[1]))
    return lax.select(wins, one[0], other[0]), lax.select(wins, one[1], other[1])
