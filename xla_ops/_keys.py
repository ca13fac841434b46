"""Floats as integers in the same order, so that NaN has a place in it.

XLA's float comparisons rank NaN by its sign bit, or not at all, and the CPU plugin's max and min
drop it. Integer ones have no such cases. A TPU cannot bitcast float64, so that has no key.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xla_ops._derivatives import with_derivative_of
from xla_ops._promotion import is_floating

_MAGNITUDE = np.int32(0x7FFFFFFF)
_INFINITY = np.int32(0x7F800000)


def has_key(x: Array) -> bool:
    return is_floating(x.dtype) and x.dtype != np.float64


def to_key(x: Array, *, nan_is_largest: bool = True) -> Array:
    """An int32 that orders as `x` does, with -0.0 equal to 0.0 and every NaN at one end."""
    bits = lax.bitcast_convert_type(lax.stop_gradient(x).astype(np.float32), np.int32)
    magnitude = bits & _MAGNITUDE
    nan = _MAGNITUDE if nan_is_largest else -_MAGNITUDE
    return jnp.where(magnitude > _INFINITY, nan, jnp.where(bits < 0, -magnitude, magnitude))


def from_key(key: Array, dtype: np.dtype) -> Array:
    bits = jnp.where(key < 0, -key | ~_MAGNITUDE, key)
    return lax.bitcast_convert_type(bits, np.float32).astype(dtype)


def to_signed_key(x: Array, *, nan_is_largest: bool) -> Array:
    """Like `to_key`, but -0.0 lies just below 0.0, and so comes back."""
    bits = lax.bitcast_convert_type(lax.stop_gradient(x).astype(np.float32), np.int32)
    nan = _MAGNITUDE if nan_is_largest else -_MAGNITUDE
    return jnp.where(bits & _MAGNITUDE > _INFINITY, nan, _flipped_if_negative(bits))


def from_signed_key(key: Array, dtype: np.dtype) -> Array:
    return lax.bitcast_convert_type(_flipped_if_negative(key), np.float32).astype(dtype)


def _flipped_if_negative(bits: Array) -> Array:
    return jnp.where(bits < 0, bits ^ _MAGNITUDE, bits)


def keeping_nan(extreme: Callable[..., Array], *arrays: Array, largest: bool) -> Array:
    """`extreme(*arrays)`, which takes maxima or minima of any dtype, with NaN winning them all."""
    dtype = arrays[0].dtype
    plain = extreme(*arrays)
    if not is_floating(dtype):
        return plain
    if has_key(arrays[0]):
        keys = (to_key(x, nan_is_largest=largest) for x in arrays)
        return with_derivative_of(plain, from_key(extreme(*keys), dtype))
    winner = np.int8(1 if largest else -1)
    marks = extreme(*(jnp.where(jnp.isnan(x), winner, np.int8(0)) for x in arrays))
    return with_derivative_of(plain, jnp.where(marks == winner, jnp.nan, plain))
