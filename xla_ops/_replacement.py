"""Ops that replace some elements by selecting, so that no infinity meets arithmetic."""

import operator

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from xla_ops._dtypes import device_finite_max, has_infinity, saturating_cast
from xla_ops._jit import jitted
from xla_ops._predicates import isnan, isneginf, isposinf
from xla_ops._promotion import accumulator, is_complex, is_exact


@jitted
def nan_to_num(
    x: ArrayLike,
    nan: ArrayLike | None = 0.0,
    posinf: ArrayLike | None = None,
    neginf: ArrayLike | None = None,
    *,
    saturate: bool = False,
) -> Array:
    """Replace NaN, +inf and -inf; by default with 0 and the finite limits of `x`'s dtype.

    Each test is made on `x` itself, so an infinite replacement stays infinite. A finite one that
    is too large for the dtype overflows, or clamps with `saturate=True`. Replacements may be
    traced. Complex numbers go by parts; integers and bool pass through.

    Args:
        x: The input.
        nan: What replaces NaN.
        posinf: What replaces +inf.
        neginf: What replaces -inf.
        saturate: Whether a replacement that is too large becomes the dtype's limit.

    Returns:
        An array in the shape of `x`.

    >>> x = jnp.array([jnp.nan, jnp.inf, 2.0], jnp.float16)
    >>> nan_to_num(x, nan=-jnp.inf).tolist()
    [-inf, 65504.0, 2.0]
    >>> nan_to_num(x, nan=1e6, saturate=True).tolist()
    [65504.0, 65504.0, 2.0]
    """
    x = jnp.asarray(x)
    if is_exact(x.dtype):
        return x
    if is_complex(x.dtype):
        parts = (nan_to_num(p, nan, posinf, neginf, saturate=saturate) for p in (x.real, x.imag))
        return lax.complex(*parts)

    def cast(value: ArrayLike) -> Array:
        if saturate:
            return saturating_cast(value, x.dtype)
        with np.errstate(over="ignore"):
            return jnp.asarray(value, accumulator(x.dtype)).astype(x.dtype)

    result = jnp.where(isnan(x), cast(0.0 if nan is None else nan), x)
    if not has_infinity(x.dtype):
        return result
    largest = device_finite_max(x.dtype)
    result = jnp.where(isposinf(x), largest if posinf is None else cast(posinf), result)
    return jnp.where(isneginf(x), -largest if neginf is None else cast(neginf), result)


@jitted
def triu(x: ArrayLike, diagonal: int = 0) -> Array:
    """Zero everything below `diagonal` in the last two axes, whatever it held.

    Args:
        x: The input.
        diagonal: The last diagonal to keep: 0 is the main one, and 1 lies above it.

    Returns:
        An array in the shape of `x`.

    >>> triu(jnp.full((2, 2), -jnp.inf), 1).tolist()
    [[0.0, -inf], [0.0, 0.0]]
    """
    x = jnp.asarray(x)
    offsets, diagonal = _diagonals("triu", x, diagonal)
    return jnp.where(offsets >= diagonal, x, jnp.zeros_like(x))


@jitted
def tril(x: ArrayLike, diagonal: int = 0) -> Array:
    """Zero everything above `diagonal` in the last two axes, whatever it held.

    Args:
        x: The input.
        diagonal: The last diagonal to keep: 0 is the main one, and 1 lies above it.

    Returns:
        An array in the shape of `x`.

    >>> tril(jnp.full((2, 2), -jnp.inf)).tolist()
    [[-inf, 0.0], [-inf, -inf]]
    """
    x = jnp.asarray(x)
    offsets, diagonal = _diagonals("tril", x, diagonal)
    return jnp.where(offsets <= diagonal, x, jnp.zeros_like(x))


def _diagonals(name: str, x: Array, diagonal: int) -> tuple[Array, int]:
    """The diagonal that each element lies on, and `diagonal` brought within int32."""
    if x.ndim < 2:
        raise ValueError(f"{name} needs at least 2 dimensions, got shape {x.shape}")
    rows, columns = (lax.broadcasted_iota(np.int32, x.shape, x.ndim - back) for back in (2, 1))
    if not isinstance(diagonal, Array):
        diagonal = min(max(operator.index(diagonal), -x.shape[-2]), x.shape[-1])
    return columns - rows, diagonal
