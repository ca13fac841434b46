"""As many uniform numbers as a sampler needs, from one `key`: two random 32-bit integers.

Each number is a hash of the key, its element's place and a turn, so a sharded draw needs no
communication. `jax.random` counts in uint64, and its numbers depend on JAX's settings.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


def uniform_pair(key: Array, like: Array, turn: Array | int) -> tuple[Array, Array]:
    """Two arrays in (0, 1), with the shape and dtype of `like`. They are finest near 0."""
    places = jnp.zeros(like.shape, np.uint32)
    for axis in range(like.ndim):
        stride = np.uint32(math.prod(like.shape[axis + 1 :]) % 2**32)
        places += lax.broadcasted_iota(np.int32, like.shape, axis).astype(np.uint32) * stride
    counter = jnp.asarray(2 * turn, np.int32).astype(np.uint32)
    coarse = threefry(key, places, counter)
    is_wide = like.dtype == np.float64
    fine = threefry(key, places, counter + 1) if is_wide else (np.uint32(2**31),) * 2

    def number(high: Array, low: Array | np.uint32) -> Array:
        fraction = (high.astype(like.dtype) + (low | 1).astype(like.dtype) * 2.0**-32) * 2.0**-32
        return jnp.minimum(fraction, below_one(like.dtype))

    return number(coarse[0], fine[0]), number(coarse[1], fine[1])


def below_one(dtype: np.dtype) -> float:
    return 1 - float(jnp.finfo(dtype).epsneg)


def threefry(key: Array, x: Array, y: Array) -> tuple[Array, Array]:
    """Threefry-2x32 with 20 rounds (Salmon and others, 2011)."""
    first, second = key[0].astype(np.uint32), key[1].astype(np.uint32)
    words = first, second, first ^ second ^ _PARITY
    x, y = x + first, y + second
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            x = x + y
            y = x ^ ((y << np.uint32(bits)) | (y >> np.uint32(32 - bits)))
        x, y = x + words[group % 3], y + words[(group + 1) % 3] + np.uint32(group)
    return x, y
