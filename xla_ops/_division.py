"""Division with a remainder. Nothing here needs XLA's float `rem` to be exact on a TPU."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from xla_ops._arithmetic import copysign
from xla_ops._derivatives import with_derivative_of
from xla_ops._jit import jitted
from xla_ops._predicates import isfinite, isinf, isnan
from xla_ops._promotion import is_exact, numpy_with, widen

# The layout of a float32.
_FRACTION_BITS, _LARGEST_EXPONENT = 23, 254
# A quotient of this many bits is found to within 1 even by a division that is some units off.
_BITS_AT_A_TIME = 16


@jitted
def floor_divide(x: ArrayLike, y: ArrayLike) -> Array:
    """The floor of the true quotient, as Python's `//`. An infinite `x` gives NaN.

    Args:
        x: The dividend.
        y: The divisor.

    Returns:
        An array in the shape that the operands broadcast to.

    >>> floor_divide(jnp.array([2**24 + 1, -7]), jnp.array([1, 2])).tolist()
    [16777217, -4]
    """
    (x, y), dtype = widen(x, y)
    if is_exact(dtype):
        quotient = trunc_divide(x, y)
        return quotient - _has_other_sign(x - quotient * y, y).astype(dtype)
    x, y = lax.stop_gradient((x, y))
    floor = _floor_by_residual(x, y) if x.dtype == np.float32 else _floor_by_rem(x, y)
    return jnp.where(y == 0, x / y, floor).astype(dtype)


@jitted
def trunc_divide(x: ArrayLike, y: ArrayLike) -> Array:
    """The quotient rounded towards zero, as in C.

    Args:
        x: The dividend.
        y: The divisor.

    Returns:
        An array in the shape that the operands broadcast to.

    >>> trunc_divide(jnp.array([2**31 - 1, -7]), jnp.array([-1, 2])).tolist()
    [-2147483647, -3]
    """
    (x, y), dtype = widen(x, y)
    if not is_exact(dtype):
        return jnp.trunc((x / y).astype(dtype))
    x, y = jnp.broadcast_arrays(x, y)
    if dtype != np.int32 or numpy_with(np.float64) is np:
        return lax.div(x, y)
    return lax.platform_dependent(x, y, cpu=_divide_as_doubles, default=lax.div)


@jitted
def remainder(x: ArrayLike, y: ArrayLike) -> Array:
    """What `floor_divide` leaves over. It has the sign of `y`.

    Args:
        x: The dividend.
        y: The divisor.

    Returns:
        An array in the shape that the operands broadcast to.

    >>> remainder(jnp.array([-7.0, 0.0]), jnp.array([3.0, jnp.inf])).tolist()
    [2.0, 0.0]
    """
    (x, y), dtype = widen(x, y)
    rest = fmod(x, y)
    return jnp.where(_has_other_sign(rest, y), rest + y, rest).astype(dtype)


def fmod(x: Array, y: Array) -> Array:
    """What `trunc_divide` leaves over, for arrays of one dtype."""
    x, y = jnp.broadcast_arrays(x, y)
    if x.dtype != np.float32:
        return lax.rem(x, y)
    return lax.platform_dependent(x, y, tpu=_fmod_by_long_division, default=lax.rem)


def _divide_as_doubles(x: Array, y: Array) -> Array:
    """Exact for int32, and a CPU has vector instructions for it."""
    return jnp.where(y == -1, -x, (x.astype(np.float64) / y.astype(np.float64)).astype(x.dtype))


def _floor_by_residual(x: Array, y: Array) -> Array:
    """The nearest whole quotient, less 1 if it is too large. Products of halves are exact."""
    nearest = jnp.round(x / y)
    rest = x
    for factor in _halves(nearest):
        for divisor in _halves(y):
            rest = rest - factor * divisor
    too_large = _has_other_sign(jnp.where(nearest == 0, x, rest), y)
    return jnp.where(isinf(x), jnp.nan, jnp.where(too_large, nearest - 1, nearest))


def _halves(x: Array) -> tuple[Array, Array]:
    """Two floats of 12 bits each that add up to `x`."""
    high = _from_bits(_bits(x) & np.int32(-(1 << 12)))
    return high, x - high


def _floor_by_rem(x: Array, y: Array) -> Array:
    rest = fmod(x, y)
    quotient = (x - rest) / y - _has_other_sign(rest, y).astype(x.dtype)
    floor = jnp.floor(quotient)
    floor = jnp.where(quotient - floor > 0.5, floor + 1, floor)
    return jnp.where(quotient == 0, copysign(jnp.zeros_like(floor), x / y), floor)


def _fmod_by_long_division(x: Array, y: Array) -> Array:
    """Divide the significands as integers. They may wrap, since each remainder is small."""
    (rest, high), (divisor, low) = _significand_and_exponent(x), _significand_and_exponent(y)
    inverse, gap = 1 / divisor.astype(np.float32), jnp.maximum(high - low, 0)
    for _ in range(-(-_LARGEST_EXPONENT // _BITS_AT_A_TIME)):
        shift = jnp.minimum(gap, _BITS_AT_A_TIME)
        estimate = rest.astype(np.float32) * (np.int32(1) << shift).astype(np.float32) * inverse
        rest, gap = (rest << shift) - jnp.round(estimate).astype(np.int32) * divisor, gap - shift
    fraction = jnp.where(rest < 0, rest + divisor, rest).astype(np.float32)
    # The exponent goes in by integers: XLA would merge two small factors into one that underflows.
    bits = _bits(fraction) + ((low - 127 - _FRACTION_BITS) << _FRACTION_BITS)
    size = jnp.where((fraction == 0) | (bits < 1 << _FRACTION_BITS), 0, _from_bits(bits))
    value = jnp.where(jnp.abs(x) < jnp.abs(y), x, copysign(size, x))
    value = jnp.where(isfinite(x) & (y != 0) & ~isnan(y), value, jnp.nan)
    return with_derivative_of(x - lax.stop_gradient(jnp.trunc(x / y)) * y, value)


def _significand_and_exponent(x: Array) -> tuple[Array, Array]:
    bits, one = _bits(lax.stop_gradient(x)), np.int32(1 << _FRACTION_BITS)
    return bits & (one - 1) | one, bits >> _FRACTION_BITS & 0xFF


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, np.int32)


def _from_bits(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, np.float32)


def _has_other_sign(rest: Array, divisor: Array) -> Array:
    return jnp.where(divisor < 0, rest > 0, rest < 0)
