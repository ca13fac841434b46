"""Counting how often values occur."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xla_ops._extremes import argmax
from xla_ops._promotion import widen


def histc(x: Array, /, bins: int, min: Array, max: Array) -> Array:
    (x,), dtype = widen(x)
    divide = jnp.divide
    if jnp.issubdtype(dtype, np.integer):
        x, divide = x.astype(np.int64), jnp.floor_divide
    low, high = jnp.asarray(min, x.dtype), jnp.asarray(max, x.dtype)
    low, high = jnp.where(low == high, x.min(), low), jnp.where(low == high, x.max(), high)
    low, high = jnp.where(low == high, low - 1, low), jnp.where(low == high, high + 1, high)
    # The barrier keeps XLA from dividing by way of an inexact reciprocal.
    places = divide((x - low) * bins, lax.optimization_barrier(high - low))
    places = jnp.where((x >= low) & (x <= high), jnp.minimum(places, bins - 1), bins)
    counts = jnp.zeros(bins, np.int32).at[places.astype(np.int32)].add(1, mode="drop")
    return counts.astype(dtype)


def mode(x: Array, axis: int, keepdims: bool, /) -> tuple[Array, Array]:
    """The smallest of the most frequent values, and where it comes last."""
    lines = jnp.moveaxis(jnp.atleast_1d(x), axis, -1)
    values = lax.sort(lines, is_stable=False)  # several times faster than with indices
    places = lax.broadcasted_iota(np.int32, values.shape, values.ndim - 1)
    starts = jnp.where(values != jnp.roll(values, 1, -1), places, 0)
    last = argmax(places - lax.cummax(starts, values.ndim - 1), -1, keepdims=True)
    commonest = jnp.where(places == last, values, 0).sum(-1).astype(x.dtype)
    found = commonest, jnp.where(lines == commonest[..., None], places, 0).max(-1).astype(np.int64)
    value, index = (jnp.expand_dims(p, axis) if keepdims and x.ndim else p for p in found)
    return value, index
