"""Recursive filters of signals."""

import jax.numpy as jnp
from jax import Array, lax

from xla_ops._promotion import widen


def recursive_filter(signal: Array, weights: Array, before: Array) -> Array:
    """`y[t] = signal[t] - sum(weights * y[t - n : t])` along the last axis, for `n` weights.

    `before` holds the `n` outputs that precede the first, oldest first.
    """
    (samples, weights, before), dtype = widen(jnp.moveaxis(signal, -1, 0), weights, before)

    def step(past: Array, sample: Array) -> tuple[Array, Array]:
        output = sample - jnp.sum(past * weights, axis=-1)
        return jnp.concatenate([past, output[..., None]], axis=-1)[..., 1:], output

    _, outputs = lax.scan(step, before, samples)
    return jnp.moveaxis(outputs, 0, -1).astype(dtype)
