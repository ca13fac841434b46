"""The span of some integers, from which the host can tell whether an op accepts them all."""

import jax.numpy as jnp
from jax import Array


def span(x: Array, ignored: int | None = None) -> Array:
    """The lowest and the highest of `x`, saturated to int32. An `ignored` value counts as 0."""
    if x.dtype != jnp.int64:
        x = x.astype(jnp.int32)
    if ignored is not None and jnp.iinfo(x.dtype).min <= ignored <= jnp.iinfo(x.dtype).max:
        x = jnp.where(x == ignored, 0, x)
    limits = jnp.iinfo(jnp.int32)
    narrow = jnp.clip(x, limits.min, limits.max).astype(jnp.int32)
    return jnp.stack([narrow.min(), narrow.max()])


def span_of_zeros(x: Array) -> Array:
    """The span of `x == 0`, whose highest is 1 if `x` holds a zero."""
    return span(x == 0)
