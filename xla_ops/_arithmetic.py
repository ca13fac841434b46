"""Elementwise arithmetic. Integers never pass through floats, and 16-bit floats use float32."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from xla_ops._derivatives import with_derivative_of
from xla_ops._jit import jitted
from xla_ops._predicates import isinf, isnan
from xla_ops._promotion import is_complex, is_exact, is_floating, promote, widen

# Every integer but 0, 1 and -1 overflows int64 with an exponent of more bits than this.
_SMALL_EXPONENT_BITS = 6


@jitted
def multiply(x: ArrayLike, y: ArrayLike) -> Array:
    """`x * y`, where NaN or infinity times False is NaN. XLA would turn that into a select.

    Args:
        x: The input.
        y: The second operand. It broadcasts with `x`.

    Returns:
        An array in the shape that the operands broadcast to.

    >>> multiply(jnp.array([jnp.inf, 2.0]), jnp.array([False, False])).tolist()
    [nan, 0.0]
    """
    x_is_mask, y_is_mask = (jnp.result_type(v) == jnp.bool_ for v in (x, y))
    (x, y), dtype = widen(x, y)
    if is_floating(dtype) and (x_is_mask or y_is_mask):
        mask, values = (x, y) if x_is_mask else (y, x)
        return jnp.where(mask != 0, values, values * 0).astype(dtype)
    return (x * y).astype(dtype)


@jitted
def power(base: ArrayLike, exponent: ArrayLike) -> Array:
    """`base ** exponent`. Integers wrap, and a negative integer exponent truncates to 0 or ±1.

    Args:
        base: The input.
        exponent: The power. It broadcasts with `base`.

    Returns:
        An array in the shape that the operands broadcast to.

    >>> power(jnp.array([-1, 4, 3]), jnp.array([-1, -1, 19])).tolist()
    [-1, 0, 1162261467]
    """
    (base, exponent), dtype = widen(base, exponent)
    if not is_exact(dtype):
        return jnp.power(base, exponent).astype(dtype)
    if dtype == jnp.bool_:
        return base | ~exponent

    def by_squaring(bits: int) -> Array:
        result, square = jnp.ones_like(base), base
        for bit in range(bits):
            result = jnp.where((exponent >> bit) & 1, result * square, result)
            square = square * square
        return result

    if exponent.ndim:
        result = by_squaring(8 * dtype.itemsize)
    else:
        result = lax.cond(
            exponent < 2**_SMALL_EXPONENT_BITS,
            lambda: by_squaring(_SMALL_EXPONENT_BITS),
            lambda: by_squaring(8 * dtype.itemsize),
        )
    return jnp.where((exponent < 0) & (jnp.abs(base) != 1), 0, result)


@jitted
def lerp(start: ArrayLike, end: ArrayLike, weight: ArrayLike) -> Array:
    """`start + weight * (end - start)`, measured from the nearer end, so both ends are exact.

    Args:
        start: The result at a weight of 0.
        end: The result at a weight of 1.
        weight: How far to go from `start` to `end`.

    Returns:
        An array in the shape that the operands broadcast to.

    >>> float(lerp(jnp.array(1e8), 1.0, 1.0))
    1.0
    """
    (start, end, weight), dtype = widen(start, end, weight, inexact=True)
    near_start = jnp.abs(weight) < 0.5
    step = jnp.where(near_start, weight, weight - 1) * (end - start)
    return (jnp.where(near_start, start, end) + step).astype(dtype)


@jitted
def signbit(x: ArrayLike) -> Array:
    """Where the sign bit is set, as it is for -0.0 and for some NaNs.

    Args:
        x: The input.

    Returns:
        A bool array in the shape of `x`.

    >>> signbit(jnp.array([-0.0, 0.0])).tolist()
    [True, False]
    """
    x = jnp.asarray(x)
    if is_complex(x.dtype):
        raise TypeError(f"signbit takes real input, got {x.dtype}")
    if is_exact(x.dtype):
        return x < 0
    # A TPU cannot bitcast float64, but narrowing keeps the sign.
    return lax.bitcast_convert_type(x.astype(np.float32), np.int32) < 0


@jitted
def copysign(x: ArrayLike, sign: ArrayLike) -> Array:
    """The magnitude of `x` with the sign bit of `sign`.

    Args:
        x: The input.
        sign: The values whose signs are taken.

    Returns:
        An array in the shape that the operands broadcast to.

    >>> copysign(jnp.array([2.0, -3.0]), -0.0).tolist()
    [-2.0, -3.0]
    """
    (x, sign), dtype = widen(x, sign, inexact=True)
    magnitude = with_derivative_of(x * jnp.sign(x), jnp.abs(x))
    return jnp.where(signbit(sign), -magnitude, magnitude).astype(dtype)


@jitted
def nextafter(x: ArrayLike, towards: ArrayLike) -> Array:
    """The float next to `x` in the direction of `towards`. A TPU has none for float64.

    Args:
        x: The input.
        towards: The values to step towards.

    Returns:
        An array in the shape that the operands broadcast to.

    >>> float(nextafter(jnp.array(1.0, jnp.bfloat16), 2.0))
    1.0078125
    """
    x, towards = jnp.broadcast_arrays(*promote(x, towards))
    if not is_floating(x.dtype):
        raise TypeError(f"nextafter takes floats, got {x.dtype}")
    stepped = lax.nextafter(lax.stop_gradient(x), lax.stop_gradient(towards))
    return with_derivative_of(jnp.where(x == towards, 0, x), stepped)


@jitted
def heaviside(x: ArrayLike, at_zero: ArrayLike) -> Array:
    """1 where `x` is positive, `at_zero` where it is zero, and 0 elsewhere, NaN included.

    Args:
        x: The input.
        at_zero: The result where `x` is 0.

    Returns:
        An array in the shape that the operands broadcast to.

    >>> heaviside(jnp.array([2.0, 0.0, jnp.nan]), 0.5).tolist()
    [1.0, 0.5, 0.0]
    """
    x, at_zero = promote(x, at_zero)
    return jnp.where(x == 0, at_zero, (x > 0).astype(x.dtype))


@jitted
def hypot(x: ArrayLike, y: ArrayLike) -> Array:
    """`sqrt(x**2 + y**2)` with no overflow on the way. An infinity wins over NaN.

    Args:
        x: The input.
        y: The second operand. It broadcasts with `x`.

    Returns:
        An array in the shape that the operands broadcast to.

    >>> hypot(jnp.array([3.0, jnp.nan]), jnp.array([4.0, -jnp.inf])).tolist()
    [5.0, inf]
    """
    (x, y), dtype = widen(x, y, inexact=True)
    return _hypot(x, y).astype(dtype)


@jitted
def logaddexp(x: ArrayLike, y: ArrayLike) -> Array:
    """`log(exp(x) + exp(y))`. Two equal infinities give that infinity.

    Args:
        x: The input.
        y: The second operand. It broadcasts with `x`.

    Returns:
        An array in the shape that the operands broadcast to.

    >>> logaddexp(jnp.array([-jnp.inf, 1000.0]), -jnp.inf).tolist()
    [-inf, 1000.0]
    """
    (x, y), dtype = widen(x, y, inexact=True)
    return _log_of_sum(x, y, 1.0).astype(dtype)


@jitted
def logaddexp2(x: ArrayLike, y: ArrayLike) -> Array:
    """`log2(2**x + 2**y)`. Two equal infinities give that infinity.

    Args:
        x: The input.
        y: The second operand. It broadcasts with `x`.

    Returns:
        An array in the shape that the operands broadcast to.

    >>> logaddexp2(jnp.array([3.0, jnp.inf]), jnp.array([3.0, jnp.inf])).tolist()
    [4.0, inf]
    """
    (x, y), dtype = widen(x, y, inexact=True)
    return _log_of_sum(x, y, math.log(2)).astype(dtype)


@jitted
def logit(x: ArrayLike, eps: ArrayLike | None = None) -> Array:
    """`log(x / (1 - x))`, after holding `x` within `[eps, 1 - eps]` if `eps` is given.

    Args:
        x: The input.
        eps: How near to 0 and 1 the input may come.

    Returns:
        An array in the shape of `x`.

    >>> logit(jnp.array([0.0, 0.5, 1.0, 2.0])).tolist()
    [-inf, 0.0, inf, nan]
    """
    (x,), dtype = widen(x, inexact=True)
    if eps is not None:
        eps = jnp.asarray(eps, x.dtype)
        x = jnp.where(eps < 0, x, jnp.where(x < eps, eps, jnp.where(x > 1 - eps, 1 - eps, x)))
    return jnp.log(x / (1 - x)).astype(dtype)


def log1p_of_decay(gap: Array) -> Array:
    """`log1p(exp(-gap))` for `gap >= 0`. In float32 XLA's `log1p` takes twice as long."""
    t = jnp.exp(-gap)
    if t.dtype != np.float32:
        return jnp.log1p(t)
    series = t * (1 - t * (1 / 2 - t * (1 / 3 - t * (1 / 4 - t * (1 / 5 - t * (1 / 6 - t / 7))))))
    return jnp.where(t < 1 / 8, series, jnp.log(1 + t))


@jax.custom_jvp
def _hypot(x: Array, y: Array) -> Array:
    x, y = jnp.abs(x), jnp.abs(y)
    large, small = jnp.where(x > y, x, y), jnp.where(x > y, y, x)
    length = jnp.where(small == 0, large, large * jnp.sqrt(1 + jnp.square(small / large)))
    return jnp.where(isinf(x) | isinf(y), jnp.inf, length)


_hypot.defjvps(
    lambda dx, length, x, y: dx * (x / length), lambda dy, length, x, y: dy * (y / length)
)


@jax.custom_jvp
def _log_of_sum(x: Array, y: Array, log_base: float) -> Array:
    gap = jnp.abs(x - y) * log_base
    total = jnp.where((x > y) | isnan(x), x, y) + log1p_of_decay(gap) / log_base
    return jnp.where(isinf(x) & (x == y), x, total)


_log_of_sum.defjvps(
    lambda dx, total, x, y, log_base: dx / (1 + jnp.exp((y - x) * log_base)),
    lambda dy, total, x, y, log_base: dy / (1 + jnp.exp((x - y) * log_base)),
    None,
)
