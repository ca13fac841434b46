"""Running totals and extremes along an axis."""

import functools

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from xla_ops._arithmetic import logaddexp
from xla_ops._axes import along, positions
from xla_ops._derivatives import taken_from
from xla_ops._extremes import Selection
from xla_ops._jit import jitted
from xla_ops._keys import keeping_nan
from xla_ops._predicates import isnan
from xla_ops._promotion import widen, widen_for_total, widest_int


@jitted
def cumsum(x: ArrayLike, axis: int, *, dtype: DTypeLike | None = None) -> Array:
    """The running sum of `x` cast to `dtype`. Integers widen, and 16-bit floats add in float32.

    Args:
        x: The input.
        axis: The axis to work along.
        dtype: The result's dtype. By default integers and bool give the widest integer, and floats
            stay.

    Returns:
        An array in the shape of `x`.

    >>> cumsum(jnp.array([127, 127], jnp.int8), 0).tolist()
    [127, 254]
    """
    wide, dtype = widen_for_total(x, dtype)
    return lax.cumsum(*along(wide, axis)).astype(dtype).reshape(wide.shape)


@jitted
def cumprod(x: ArrayLike, axis: int, *, dtype: DTypeLike | None = None) -> Array:
    """The running product of `x` cast to `dtype`. It widens as `cumsum` does.

    Args:
        x: The input.
        axis: The axis to work along.
        dtype: The result's dtype. By default integers and bool give the widest integer, and floats
            stay.

    Returns:
        An array in the shape of `x`.

    >>> cumprod(jnp.array([512, 512, 1 / 512], jnp.float16), 0).tolist()
    [512.0, inf, 512.0]
    """
    wide, dtype = widen_for_total(x, dtype)
    return lax.cumprod(*along(wide, axis)).astype(dtype).reshape(wide.shape)


@jitted
def logcumsumexp(x: ArrayLike, axis: int) -> Array:
    """The running `logsumexp`.

    Args:
        x: The input.
        axis: The axis to work along.

    Returns:
        An array in the shape of `x`.

    >>> logcumsumexp(jnp.array([-jnp.inf, -jnp.inf, 1000.0]), 0).tolist()
    [-inf, -inf, 1000.0]
    """
    (wide,), dtype = widen(x, inexact=True)
    line, axis = along(wide, axis)
    totals = lax.platform_dependent(
        line,
        tpu=lambda line: logcumsumexp_by_doubling(line, axis),
        default=lambda line: lax.associative_scan(logaddexp, line, axis=axis),
    )
    return totals.astype(dtype).reshape(wide.shape)


def logcumsumexp_by_doubling(x: Array, axis: int) -> Array:
    """More work than a tree, but a loop. Unrolled, the tree takes minutes to compile for a TPU."""
    length = x.shape[axis]
    edges = [(length * (other == axis), 0) for other in range(x.ndim)]

    def reach_further(level: Array, totals: Array) -> Array:
        shift = 1 << level
        earlier = lax.dynamic_slice_in_dim(jnp.pad(totals, edges), length - shift, length, axis)
        return jnp.where(positions(x, axis) >= shift, logaddexp(earlier, totals), totals)

    return lax.fori_loop(0, (length - 1).bit_length(), reach_further, x) if x.size else x


@jitted
def cummax(x: ArrayLike, axis: int) -> Selection:
    """The running maximum and its index. NaN stays once met, and a tie moves the index on.

    Args:
        x: The input.
        axis: The axis to work along.

    Returns:
        The named tuple `(values, indices)`, both in the shape of `x`.

    >>> [part.tolist() for part in cummax(jnp.array([3.0, 3.0, jnp.nan, 9.0]), 0)]
    [[3.0, 3.0, nan, nan], [0, 1, 2, 2]]
    """
    return _running_extreme(jnp.asarray(x), axis, largest=True)


@jitted
def cummin(x: ArrayLike, axis: int) -> Selection:
    """The running minimum and its index. NaN stays once met, and a tie moves the index on.

    Args:
        x: The input.
        axis: The axis to work along.

    Returns:
        The named tuple `(values, indices)`, both in the shape of `x`.

    >>> [part.tolist() for part in cummin(jnp.array([3, 5, 3, 1]), 0)]
    [[3, 3, 3, 1], [0, 0, 2, 3]]
    """
    return _running_extreme(jnp.asarray(x), axis, largest=False)


def _running_extreme(x: Array, axis: int, *, largest: bool) -> Selection:
    line, axis = along(x.astype(jnp.int8) if x.dtype == jnp.bool_ else x, axis)
    # Two plain scans compile several times faster for a TPU than one over (value, index) pairs.
    scan = functools.partial(lax.cummax if largest else lax.cummin, axis=axis)
    values = keeping_nan(scan, lax.stop_gradient(line), largest=largest)
    indices = lax.cummax(jnp.where((line == values) | isnan(line), positions(line, axis), 0), axis)
    values = taken_from(line, indices, axis, values).astype(x.dtype)
    return Selection(values.reshape(x.shape), indices.astype(widest_int()).reshape(x.shape))


def cumprod_backward(grad: Array, x: Array, axis: int, output: Array) -> Array:
    """The CPU's first derivative of `cumprod`: a quotient, up to the first zero of each line."""
    shape = x.shape
    if x.size <= 1 or x.shape[axis] == 1:
        return grad
    (grad, x, output), dtype = widen(*map(jnp.atleast_1d, (grad, x, output)))
    x, axis = along(x, axis)
    zeros_so_far = lax.cumsum((x == 0).astype(jnp.int32), axis)
    before, first_zero = zeros_so_far == 0, (x == 0) & (zeros_so_far == 1)
    to_come = lax.cumsum(jnp.where(before, grad * output.conj(), 0), axis, reverse=True)
    after = lax.cumprod(jnp.where(first_zero | (zeros_so_far != 1), 1, x), axis).conj()
    at_zero = (jnp.where(zeros_so_far == 1, grad, 0) * after).sum(axis, keepdims=True)
    at_zero *= jnp.where(before, x, 1).prod(axis, keepdims=True).conj()
    result = jnp.where(before, to_come / x.conj(), jnp.where(first_zero, at_zero, 0))
    return result.astype(dtype).reshape(shape)
