"""Cutting an axis into windows, and adding windows back. Short ones take only slices and pads."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xla_ops._promotion import widen

Pair = tuple[int, int]
# How many steps a window may span before a gather replaces the slices.
_MOST_SLICES = 64


def unfold(x: Array, axis: int, size: int, step: int, dilation: int = 1) -> Array:
    """The windows along `axis`, with their elements along a new last axis."""
    span = _span(size, dilation)
    x = jnp.moveaxis(x, axis, -1)
    count, blocks = (x.shape[-1] - span) // step + 1, -(-span // step)
    if not size:
        windows = jnp.zeros((*x.shape[:-1], count, 0), x.dtype)
    elif blocks > _MOST_SLICES:
        windows = jnp.take(x, _places(count, size, step, dilation), -1, mode="clip")
    else:
        rows = _fitted(x, (count + blocks - 1) * step)
        rows = rows.reshape(*x.shape[:-1], count + blocks - 1, step)
        windows = jnp.concatenate([rows[..., i : i + count, :] for i in range(blocks)], -1)
        windows = lax.slice_in_dim(windows, 0, span, dilation, x.ndim)
    return jnp.moveaxis(windows, -2, axis % x.ndim)


def fold(windows: Array, axis: int, length: int, step: int, dilation: int = 1) -> Array:
    """The transpose of `unfold`: where windows overlap, their elements add up."""
    axis %= windows.ndim - 1
    (windows,), dtype = widen(jnp.moveaxis(windows, axis, -2))
    *lead, count, size = windows.shape
    blocks, zero = -(-_span(size, dilation) // step), np.zeros((), windows.dtype)
    if not size or blocks > _MOST_SLICES:
        places = _places(count, size, step, dilation)
        total = jnp.zeros((*lead, length), windows.dtype).at[..., places].add(windows)
    else:
        untouched = [(0, 0, 0)] * len(lead)
        spaced = lax.pad(windows, zero, [*untouched, (0, 0, 0), (0, 0, dilation - 1)])
        parts = (
            lax.pad(part, zero, [*untouched, (i, blocks - 1 - i, 0), (0, 0, 0)])
            for i, part in enumerate(jnp.split(_fitted(spaced, blocks * step), blocks, -1))
        )
        rows = functools.reduce(jnp.add, parts)
        total = _fitted(rows.reshape(*lead, (count + blocks - 1) * step), length)
    return jnp.moveaxis(total, -1, axis).astype(dtype)


def im2col(x: Array, kernel: Pair, dilation: Pair, padding: Pair, stride: Pair, /) -> Array:
    """Images as matrices, with a column for each window."""
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(side, side) for side in padding])
    for axis, geometry in enumerate(zip(kernel, stride, dilation, strict=True), x.ndim - 2):
        x = unfold(x, axis, *geometry)
    x = jnp.moveaxis(x, (-2, -1), (-4, -3))
    return x.reshape(*x.shape[:-5], math.prod(x.shape[-5:-2]), math.prod(x.shape[-2:]))


def col2im(
    columns: Array, sizes: Pair, kernel: Pair, dilation: Pair, padding: Pair, stride: Pair, /
) -> Array:
    """The transpose of `im2col`, for images of `sizes`."""
    (x,), dtype = widen(columns)
    padded = [size + 2 * side for size, side in zip(sizes, padding, strict=True)]
    counts = [(padded[i] - _span(kernel[i], dilation[i])) // stride[i] + 1 for i in (0, 1)]
    x = x.reshape(*x.shape[:-2], x.shape[-2] // math.prod(kernel), *kernel, *counts)
    x = jnp.moveaxis(x, (-4, -3), (-2, -1))
    for i in (1, 0):
        x = fold(x, columns.ndim - 1 + i, padded[i], stride[i], dilation[i])
    inner = (slice(side, side + size) for side, size in zip(padding, sizes, strict=True))
    return x[(..., *inner)].astype(dtype)


def _span(size: int, dilation: int) -> int:
    return max(dilation * (size - 1) + 1, 0)


def _places(count: int, size: int, step: int, dilation: int) -> Array:
    return lax.iota(np.int32, count)[:, None] * step + lax.iota(np.int32, size) * dilation


def _fitted(x: Array, length: int) -> Array:
    """`x` with its last axis cut, or padded with zeros, to `length`."""
    missing = max(length - x.shape[-1], 0)
    return jnp.pad(x[..., :length], [(0, 0)] * (x.ndim - 1) + [(0, missing)])
