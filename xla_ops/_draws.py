"""Random draws from `bits`: integers that are uniform below `LEVELS`, all exact in float32."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

LEVELS = 2**24


def bernoulli(bits: Array, p: Array) -> Array:
    return bits.astype(np.float32) < p.astype(np.float32) * LEVELS


def exponential(bits: Array, rate: Array | float = 1.0) -> Array:
    """Never 0, because callers take the logarithm of a draw."""
    return -jnp.log1p(jnp.maximum(bits.astype(np.float32), 0.5) / -LEVELS) / rate


def with_replacement(bits: Array, weights: Array) -> Array:
    """A class for each of `bits`, by the last axis of `weights`."""
    totals = jnp.cumsum(weights.astype(np.float32), -1)
    targets = (bits + 1).astype(np.float32) / LEVELS * totals[..., -1:]
    search = jnp.searchsorted if weights.ndim == 1 else jax.vmap(jnp.searchsorted)
    return search(totals, targets).astype(int)


def without_replacement(bits: Array, weights: Array, count: int) -> Array:
    """The first `count` classes in a race where each arrives at its own rate."""
    speeds = jnp.log(weights.astype(np.float32)) - jnp.log(exponential(bits))
    return lax.top_k(speeds, count)[1].astype(int)
