"""Resizing masks to their boxes, whose sizes are data."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xla_ops._detection.boxes import multiplied
from xla_ops._promotion import widen


def paste(masks: Array, boxes: Array, height: int, width: int) -> Array:
    """For each mask, an image of zeros with the mask resized bilinearly to its box.

    A box is its first column and row, then its last, as integers.
    """
    (masks,), dtype = widen(masks)
    left, top, right, bottom = boxes.astype(np.int32).T[..., None]
    wide = _stretched(masks.mT, left, right, width)
    return _stretched(wide.mT, top, bottom, height).astype(dtype)


def _stretched(masks: Array, first: Array, last: Array, length: int) -> Array:
    """Each mask's rows, spread from `first` to `last` among `length`."""
    pixels, count = lax.iota(np.int32, length), masks.shape[1]
    scale = count / jnp.maximum(last - first + 1, 1).astype(masks.dtype)
    centres = (pixels - first).astype(masks.dtype) + 0.5
    # The barrier keeps XLA from rounding a place one way for the row and another for its weight.
    places = lax.optimization_barrier(jnp.maximum(multiplied(scale, centres) - 0.5, 0))
    rows = places.astype(np.int32)
    share = (places - rows)[..., None]
    take = jax.vmap(functools.partial(jnp.take, axis=0, mode="clip"))
    mixed = take(masks, rows) * (1 - share) + take(masks, rows + 1) * share
    return jnp.where(((pixels >= first) & (pixels <= last))[..., None], mixed, 0)
