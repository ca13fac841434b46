"""Vector norms and distances."""

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from xla_ops._axes import Axes, reduced_axes
from xla_ops._derivatives import with_derivative_of
from xla_ops._extremes import amax, amin
from xla_ops._jit import jitted
from xla_ops._promotion import is_complex, widen
from xla_ops._reductions import root


@jitted
def vector_norm(
    x: ArrayLike, ord: float = 2, axis: Axes = None, *, keepdims: bool = False
) -> Array:
    """`sum(abs(x) ** ord) ** (1 / ord)` over `axis`, or over everything, in at least float32.

    Order 0 counts the elements that are not zero, and ±inf gives the largest or least magnitude.

    Args:
        x: The input.
        ord: The order of the norm.
        axis: The axis or axes to reduce; all by default.
        keepdims: Whether each reduced axis stays, with size 1.

    Returns:
        An array without the reduced axes, unless `keepdims`.

    >>> x = jnp.array([300.0, -400.0], jnp.float16)
    >>> float(vector_norm(x)), float(vector_norm(x, jnp.inf))
    (500.0, 400.0)
    """
    (x,), dtype = widen(x, inexact=True)
    axes = reduced_axes(x, axis)
    size = jnp.abs(x)
    if not is_complex(dtype):
        size = with_derivative_of(x * jnp.sign(x), size)
    if ord == 0:
        norm = (x != 0).sum(axes, size.dtype, keepdims=keepdims)
    elif ord == 1 or ((not axes or not x.size) and ord > 0):
        norm = size.sum(axes, keepdims=keepdims)
    elif math.isinf(ord):
        norm = (amax if ord > 0 else amin)(size, axes, keepdims=keepdims)
    elif ord == 2:
        norm = root((size * size).sum(axes, keepdims=keepdims))
    else:
        norm = _power(_power(size, ord).sum(axes, keepdims=keepdims), 1 / ord)
    return norm.astype(jnp.finfo(dtype).dtype)


@jitted
def cdist(x: ArrayLike, y: ArrayLike, p: float = 2) -> Array:
    """The `p`-norm distance from each row of `x` to each row of `y`. Leading axes broadcast.

    As on the CPU, `p=inf` passes over NaN.

    Args:
        x: Points, one to a row.
        y: Other points.
        p: The order of the norm.

    Returns:
        An array of shape `(..., rows of x, rows of y)`.

    >>> cdist(jnp.zeros((1, 2)), jnp.array([[3.0, 4.0], [0.0, 1.0]])).tolist()
    [[5.0, 1.0]]
    """
    return _distances(x, y, p, skip_nan=math.isinf(p))


def _distances(x: ArrayLike, y: ArrayLike, p: float, *, skip_nan: bool) -> Array:
    (x, y), dtype = widen(x, y, inexact=True)
    if min(x.ndim, y.ndim) < 2 or x.shape[-1] != y.shape[-1] or p < 0:
        raise ValueError(
            f"cdist needs matrices of equal width and p >= 0, got {x.shape}, {y.shape} and p={p}"
        )
    gaps = x[..., :, None, :] - y[..., None, :, :]
    if p == 0:
        return jnp.where(jnp.isnan(gaps), gaps, gaps != 0).sum(-1).astype(dtype)
    if skip_nan:
        gaps = jnp.where(jnp.isnan(gaps), 0, gaps)
    return vector_norm(gaps, p, -1).astype(dtype)


@jitted
def pdist(x: ArrayLike, p: float = 2) -> Array:
    """The `p`-norm distance of each pair of rows: the upper triangle of `cdist(x, x)`, flattened.

    Unlike `cdist`, it keeps NaN for every `p`.

    Args:
        x: Points, one to a row.
        p: The order of the norm.

    Returns:
        A distance for each pair.

    >>> pdist(jnp.array([[0.0, 0.0], [3.0, 4.0], [0.0, 1.0]]), 0).tolist()
    [2.0, 1.0, 2.0]
    """
    x = jnp.asarray(x)
    if x.ndim != 2:
        raise ValueError(f"pdist needs a matrix, got shape {x.shape}")
    rows, count = len(x), len(x) * (len(x) - 1) // 2
    square = jnp.pad(_distances(x, x, p, skip_nan=False).ravel(), (0, rows + 1))

    # Each row's tail is overwritten by the next row. One scatter compiles slowly for a TPU.
    def append_row(i: Array, triangle: Array) -> Array:
        beyond_diagonal = lax.dynamic_slice(square, (i * (rows + 1) + 1,), (rows,))
        return lax.dynamic_update_slice(triangle, beyond_diagonal, (i * (2 * rows - i - 1) // 2,))

    return lax.fori_loop(0, rows, append_row, jnp.zeros(count + rows, square.dtype))[:count]


def pair_numbers(rows: int) -> Array:
    """Where the pair (i, j) stands in the result of `pdist`; beyond its end unless i < j."""
    i, j = jnp.indices((rows, rows), sparse=True, dtype=int)
    return jnp.where(i < j, i * (2 * rows - i - 3) // 2 + j - 1, rows * rows)


def general_norm(x: Array, order: Array) -> Array:
    """The norm of each row, as a column, for a traced order that is neither 0 nor infinite."""
    return _power(_power(jnp.abs(x), order).sum(-1, keepdims=True), 1 / order)


def general_cdist(x: Array, y: Array, p: Array) -> Array:
    (x, y), dtype = widen(x, y, inexact=True)
    return general_norm(x[..., :, None, :] - y[..., None, :, :], p)[..., 0].astype(dtype)


def _power(x: Array, exponent: Array | float) -> Array:
    """`x ** exponent`, with a derivative of 0 at 0."""
    at_zero = jnp.where(exponent > 0, jnp.zeros((), x.dtype), jnp.inf)
    return jnp.where(x == 0, at_zero, jnp.where(x == 0, 1, x) ** exponent)


def cdist_backward(grad: Array, x: Array, y: Array, p: Array | float, distances: Array) -> Array:
    """The gradient of `cdist` for `x`, from the saved distances. It is 0 where they are."""
    gaps = x[..., :, None, :] - y[..., None, :, :]
    grad, distances = grad[..., None], distances[..., None]
    sign = (gaps > 0).astype(x.dtype) - (gaps < 0).astype(x.dtype)
    known = None if isinstance(p, Array) else p  # a traced order is a general one
    if known == 0:
        terms = jnp.zeros_like(gaps)
    elif known == 1:
        terms = grad * sign
    elif known == math.inf:
        shortfall = distances - jnp.abs(gaps)
        terms = grad * sign * jnp.where(jnp.isnan(shortfall), jnp.nan, jnp.where(shortfall, 0, 1))
    else:
        slope = gaps if known == 2 else sign * jnp.abs(gaps) ** (p - 1)
        flat = (distances == 0) | ((gaps == 0) & (p < 1))
        terms = jnp.where(flat, 0, grad * slope / distances ** (p - 1))
    return terms.sum(-2)
