"""Sums and what is built on them. 16-bit floats add up in float32, and integers in int64."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from xla_ops._axes import Axes, reduced_axes, reduced_shape
from xla_ops._derivatives import with_derivative_of
from xla_ops._jit import jitted
from xla_ops._predicates import isfinite, isnan
from xla_ops._promotion import is_complex, widen, widen_for_total, widest_int


@jitted
def sum(
    x: ArrayLike, axis: Axes = None, *, keepdims: bool = False, dtype: DTypeLike | None = None
) -> Array:
    """The sum over `axis`, or over everything, of `x` cast to `dtype`.

    Args:
        x: The input.
        axis: The axis or axes to reduce; all by default.
        keepdims: Whether each reduced axis stays, with size 1.
        dtype: The result's dtype. By default integers and bool give the widest integer, and floats
            stay.

    Returns:
        An array without the reduced axes, unless `keepdims`.

    >>> float(sum(jnp.array([6e4, 6e4, -6e4], jnp.float16)))
    60000.0
    """
    x, dtype = widen_for_total(x, dtype)
    return x.sum(reduced_axes(x, axis), x.dtype, keepdims=keepdims).astype(dtype)


@jitted
def nansum(
    x: ArrayLike, axis: Axes = None, *, keepdims: bool = False, dtype: DTypeLike | None = None
) -> Array:
    """`sum` with NaN counted as 0.

    Args:
        x: The input.
        axis: The axis or axes to reduce; all by default.
        keepdims: Whether each reduced axis stays, with size 1.
        dtype: The result's dtype. By default integers and bool give the widest integer, and floats
            stay.

    Returns:
        An array without the reduced axes, unless `keepdims`.

    >>> float(nansum(jnp.array([1.0, jnp.nan, 2.0])))
    3.0
    """
    x = jnp.asarray(x)
    return sum(jnp.where(isnan(x), jnp.zeros_like(x), x), axis, keepdims=keepdims, dtype=dtype)


@jitted
def mean(x: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The mean over `axis`, or over everything. That of no elements is NaN.

    Args:
        x: The input.
        axis: The axis or axes to reduce; all by default.
        keepdims: Whether each reduced axis stays, with size 1.

    Returns:
        An array without the reduced axes, unless `keepdims`.

    >>> float(mean(jnp.array([6e4, 6e4], jnp.float16)))
    60000.0
    """
    (x,), dtype = widen(x, inexact=True)
    axes = reduced_axes(x, axis)
    return (x.sum(axes, keepdims=keepdims) / _count(x, axes)).astype(dtype)


@jitted
def nanmean(x: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The mean of the elements that are not NaN, or NaN if all are.

    Args:
        x: The input.
        axis: The axis or axes to reduce; all by default.
        keepdims: Whether each reduced axis stays, with size 1.

    Returns:
        An array without the reduced axes, unless `keepdims`.

    >>> float(nanmean(jnp.array([1.0, jnp.nan, 2.0])))
    1.5
    """
    (x,), dtype = widen(x, inexact=True)
    count = sum(~isnan(x), axis, keepdims=keepdims).astype(x.dtype)
    return (nansum(x, axis, keepdims=keepdims) / count).astype(dtype)


@jitted
def prod(
    x: ArrayLike, axis: Axes = None, *, keepdims: bool = False, dtype: DTypeLike | None = None
) -> Array:
    """The product over `axis`, or over everything, of `x` cast to `dtype`.

    Args:
        x: The input.
        axis: The axis or axes to reduce; all by default.
        keepdims: Whether each reduced axis stays, with size 1.
        dtype: The result's dtype. By default integers and bool give the widest integer, and floats
            stay.

    Returns:
        An array without the reduced axes, unless `keepdims`.

    >>> int(prod(jnp.array([100, -100, 3], jnp.int8)))
    -30000
    """
    x, dtype = widen_for_total(x, dtype)
    return x.prod(reduced_axes(x, axis), x.dtype, keepdims=keepdims).astype(dtype)


@jitted
def count_nonzero(x: ArrayLike, axis: Axes = None) -> Array:
    """How many elements are not zero. NaN is not.

    Args:
        x: The input.
        axis: The axis or axes to reduce; all by default.

    Returns:
        The counts, without the reduced axes.

    >>> int(count_nonzero(jnp.array([0.0, -0.0, jnp.nan, 2.0])))
    2
    """
    x = jnp.asarray(x)
    counter = jnp.int32 if x.size < 2**31 else widest_int()
    return sum(x != 0, axis, dtype=counter).astype(widest_int())


@jitted
def var(
    x: ArrayLike, axis: Axes = None, *, correction: ArrayLike = 1, keepdims: bool = False
) -> Array:
    """The sum of squared deviations over `max(count - correction, 0)`, in two passes.

    Args:
        x: The input.
        axis: The axis or axes to reduce; all by default.
        correction: What is taken off the count. The default is torch's 1; `jnp.var` has 0.
        keepdims: Whether each reduced axis stays, with size 1.

    Returns:
        An array without the reduced axes, unless `keepdims`.

    >>> float(var(jnp.array([200.0, -100.0], jnp.float16)))
    44992.0
    """
    (x,), dtype = widen(x, inexact=True)
    return _variance(x, axis, correction, keepdims).astype(jnp.finfo(dtype).dtype)


@jitted
def std(
    x: ArrayLike, axis: Axes = None, *, correction: ArrayLike = 1, keepdims: bool = False
) -> Array:
    """The root of `var`, finite even where the variance is too large for the dtype.

    Args:
        x: The input.
        axis: The axis or axes to reduce; all by default.
        correction: What is taken off the count. The default is torch's 1; `jnp.var` has 0.
        keepdims: Whether each reduced axis stays, with size 1.

    Returns:
        An array without the reduced axes, unless `keepdims`.

    >>> float(std(jnp.array([600.0, -600.0], jnp.float16), correction=0))
    600.0
    """
    (x,), dtype = widen(x, inexact=True)
    return root(_variance(x, axis, correction, keepdims)).astype(jnp.finfo(dtype).dtype)


@jitted
def logsumexp(x: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """`log(sum(exp(x)))`. A row of -inf gives -inf, and one that holds +inf gives +inf.

    Args:
        x: The input.
        axis: The axis or axes to reduce; all by default.
        keepdims: Whether each reduced axis stays, with size 1.

    Returns:
        An array without the reduced axes, unless `keepdims`.

    >>> logsumexp(jnp.array([[-jnp.inf, -jnp.inf], [jnp.inf, 0.0]]), 1).tolist()
    [-inf, inf]
    """
    (x,), dtype = widen(x, inexact=True)
    axes = reduced_axes(x, axis)
    return _logsumexp(x, axes).astype(dtype).reshape(reduced_shape(x, axes, keepdims))


@jitted
def softmax(x: ArrayLike, axis: int = -1) -> Array:
    """`exp(x)` over its sum along `axis`. A row of -inf gives NaN, as on the CPU.

    Args:
        x: The input.
        axis: The last by default. torch has no default.

    Returns:
        An array in the shape of `x`.

    >>> softmax(jnp.array([0.0, -jnp.inf, 0.0], jnp.float16)).tolist()
    [0.5, 0.0, 0.5]
    """
    (x,), dtype = widen(x, inexact=True)
    axes = reduced_axes(x, axis)
    weights = jnp.exp(x - _peak(x, axes))
    return (weights / weights.sum(axes, keepdims=True)).astype(dtype)


@jitted
def log_softmax(x: ArrayLike, axis: int = -1) -> Array:
    """The logarithm of `softmax`.

    Args:
        x: The input.
        axis: The last by default. torch has no default.

    Returns:
        An array in the shape of `x`.

    >>> log_softmax(jnp.array([5.0, -jnp.inf], jnp.float16)).tolist()
    [0.0, -inf]
    """
    (x,), dtype = widen(x, inexact=True)
    axes = reduced_axes(x, axis)
    shifted = x - _peak(x, axes)
    return (shifted - jnp.log(jnp.exp(shifted).sum(axes, keepdims=True))).astype(dtype)


def root(x: Array) -> Array:
    """The square root, with a derivative of 0 at 0, as torch gives norms and deviations."""
    flat_at_zero = jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))
    return with_derivative_of(flat_at_zero, jnp.sqrt(x))  # a plain root fuses with its sum


def _count(x: Array, axes: tuple[int, ...]) -> float:
    return float(math.prod(x.shape[axis] for axis in axes))


def _variance(x: Array, axis: Axes, correction: ArrayLike, keepdims: bool) -> Array:
    axes = reduced_axes(x, axis)
    deviation = x - mean(x, axes, keepdims=True)
    squares = (deviation * deviation.conj()).real if is_complex(x.dtype) else deviation * deviation
    freedom = _count(x, axes) - jnp.asarray(correction, squares.dtype)
    return squares.sum(axes, keepdims=keepdims) / jnp.where(freedom < 0, 0, freedom)


def _peak(x: Array, axes: tuple[int, ...]) -> Array:
    # This maximum may drop a NaN: it comes back through the sum.
    return lax.stop_gradient(x.real).max(axes, keepdims=True, initial=-jnp.inf)


def _shifted_logsumexp(x: Array, axes: tuple[int, ...]) -> Array:
    peak = _peak(x, axes)
    shift = jnp.where(isfinite(peak), peak, 0)
    return jnp.log(jnp.exp(x - shift).sum(axes, keepdims=True)) + shift


_logsumexp = jax.custom_jvp(_shifted_logsumexp, nondiff_argnums=(1,))


@_logsumexp.defjvp
def _(axes: tuple[int, ...], primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    result = _logsumexp(primals[0], axes)
    return result, (tangents[0] * jnp.exp(primals[0] - result)).sum(axes, keepdims=True)
