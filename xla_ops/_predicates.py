"""Tests for NaN, infinity and equality that hold for every dtype."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from xla_ops._dtypes import has_infinity
from xla_ops._jit import jitted
from xla_ops._promotion import is_complex, promote


@jitted
def isnan(x: ArrayLike) -> Array:
    """Where `x`, or either part of a complex `x`, is NaN.

    Args:
        x: The input.

    Returns:
        A bool array in the shape of `x`.

    >>> isnan(jnp.array([jnp.nan, jnp.inf])).tolist()
    [True, False]
    """
    return jnp.not_equal(x, x)


@jitted
def isinf(x: ArrayLike) -> Array:
    """Where `x`, or either part of a complex `x`, is infinite.

    Args:
        x: The input.

    Returns:
        A bool array in the shape of `x`.

    >>> isinf(jnp.array([jnp.nan, -jnp.inf])).tolist()
    [False, True]
    """
    x = jnp.asarray(x)
    if is_complex(x.dtype):
        return isinf(x.real) | isinf(x.imag)
    return isposinf(x) | isneginf(x)


@jitted
def isposinf(x: ArrayLike) -> Array:
    """Where real `x` is +inf. The largest value of a dtype with no infinity is not.

    Args:
        x: The input.

    Returns:
        A bool array in the shape of `x`.

    >>> isposinf(jnp.array([jnp.inf, -jnp.inf])).tolist()
    [True, False]
    """
    return _is_infinity("isposinf", jnp.asarray(x), jnp.inf)


@jitted
def isneginf(x: ArrayLike) -> Array:
    """Where real `x` is -inf. The lowest value of a dtype with no infinity is not.

    Args:
        x: The input.

    Returns:
        A bool array in the shape of `x`.

    >>> isneginf(jnp.array([-128, 0], jnp.int8)).tolist()
    [False, False]
    """
    return _is_infinity("isneginf", jnp.asarray(x), -jnp.inf)


@jitted
def isfinite(x: ArrayLike) -> Array:
    """Where `x` is neither NaN nor infinite.

    Args:
        x: The input.

    Returns:
        A bool array in the shape of `x`.

    >>> isfinite(jnp.array([1.0, jnp.nan, jnp.inf])).tolist()
    [True, False, False]
    """
    return ~(isnan(x) | isinf(x))


@jitted
def equal(x: ArrayLike, y: ArrayLike) -> Array:
    """Whether `x` and `y` have the same shape and elements. NaN equals nothing, not even itself.

    Args:
        x: The input.
        y: The array to compare it with.

    Returns:
        A 0-d bool array.

    >>> x = jnp.array([1.0, jnp.nan])
    >>> bool(equal(x, x))
    False
    """
    x, y = promote(x, y)
    return jnp.all(x == y) if x.shape == y.shape else jnp.asarray(False)


def _is_infinity(name: str, x: Array, infinity: float) -> Array:
    if is_complex(x.dtype):
        raise TypeError(f"{name} takes real input, got {x.dtype}; use isinf, or test one part")
    return x == infinity if has_infinity(x.dtype) else jnp.zeros_like(x, bool)
