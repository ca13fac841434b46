"""Maxima and minima. NaN wins both, and a tie goes to the first element."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from xla_ops._axes import Axes, along, positions, reduced_axes, reduced_shape, require_elements
from xla_ops._derivatives import taken_from, with_derivative_of
from xla_ops._jit import jitted
from xla_ops._keys import has_key, keeping_nan, to_key
from xla_ops._predicates import isnan
from xla_ops._promotion import is_floating, promote, widest_int


class Selection(NamedTuple):
    """Elements, and where they were found."""

    values: Array
    indices: Array


@jitted
def maximum(x: ArrayLike, y: ArrayLike) -> Array:
    """The larger of each pair, or NaN if either is. A tie shares the gradient.

    Args:
        x: The input.
        y: The second operand. It broadcasts with `x`.

    Returns:
        An array in the shape that the operands broadcast to.

    >>> maximum(jnp.array([1.0, jnp.nan]), 2.0).tolist()
    [2.0, nan]
    """
    return _pick(True, *promote(x, y))


@jitted
def minimum(x: ArrayLike, y: ArrayLike) -> Array:
    """The smaller of each pair, or NaN if either is. A tie shares the gradient.

    Args:
        x: The input.
        y: The second operand. It broadcasts with `x`.

    Returns:
        An array in the shape that the operands broadcast to.

    >>> minimum(jnp.array([1.0, jnp.nan]), 2.0).tolist()
    [1.0, nan]
    """
    return _pick(False, *promote(x, y))


@jitted
def fmax(x: ArrayLike, y: ArrayLike) -> Array:
    """The larger of each pair, passing over NaN unless both are.

    Args:
        x: The input.
        y: The second operand. It broadcasts with `x`.

    Returns:
        An array in the shape that the operands broadcast to.

    >>> fmax(jnp.array([3.0, jnp.nan]), 2.0).tolist()
    [3.0, 2.0]
    """
    x, y = promote(x, y)
    return jnp.where((x >= y) | isnan(y), x, y)


@jitted
def fmin(x: ArrayLike, y: ArrayLike) -> Array:
    """The smaller of each pair, passing over NaN unless both are.

    Args:
        x: The input.
        y: The second operand. It broadcasts with `x`.

    Returns:
        An array in the shape that the operands broadcast to.

    >>> fmin(jnp.array([1.0, jnp.nan]), 2.0).tolist()
    [1.0, 2.0]
    """
    x, y = promote(x, y)
    return jnp.where((x <= y) | isnan(y), x, y)


@jitted
def clamp(x: ArrayLike, min: ArrayLike | None = None, max: ArrayLike | None = None) -> Array:
    """`x` held within the bounds. A missing bound leaves infinity alone, and NaN stays NaN.

    If the bounds cross, `max` wins. An element that lies on a bound keeps its whole gradient.

    Args:
        x: The input.
        min: The lower bound, if any.
        max: The upper bound, if any.

    Returns:
        An array in the shape that the operands broadcast to.

    >>> clamp(jnp.array([-jnp.inf, 5.0, jnp.nan]), max=1.0).tolist()
    [-inf, 1.0, nan]
    """
    if min is None and max is None:
        raise ValueError("clamp needs min, max or both")
    x, *bounds = promote(x, *(bound for bound in (min, max) if bound is not None))
    result = jnp.where(isnan(x), lax.stop_gradient(x), x)
    if min is not None:
        result = jnp.where((result < bounds[0]) | isnan(bounds[0]), bounds[0], result)
    if max is not None:
        result = jnp.where((result > bounds[-1]) | isnan(bounds[-1]), bounds[-1], result)
    return result


@jitted
def amax(x: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The maximum over `axis`, or over everything. Ties share the gradient.

    Args:
        x: The input.
        axis: The axis or axes to reduce; all by default.
        keepdims: Whether each reduced axis stays, with size 1.

    Returns:
        An array without the reduced axes, unless `keepdims`.

    >>> amax(jnp.array([[-jnp.inf, -jnp.inf], [1.0, jnp.nan]]), 1).tolist()
    [-inf, nan]
    """
    return _extreme("amax", jnp.asarray(x), axis, keepdims, largest=True)


@jitted
def amin(x: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The minimum over `axis`, or over everything. Ties share the gradient.

    Args:
        x: The input.
        axis: The axis or axes to reduce; all by default.
        keepdims: Whether each reduced axis stays, with size 1.

    Returns:
        An array without the reduced axes, unless `keepdims`.

    >>> amin(jnp.array([[jnp.inf, jnp.inf], [1.0, jnp.nan]]), 1).tolist()
    [inf, nan]
    """
    return _extreme("amin", jnp.asarray(x), axis, keepdims, largest=False)


@jitted
def argmax(x: ArrayLike, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """The index of the first NaN, or else of the first maximum; in flattened `x` by default.

    Args:
        x: The input.
        axis: The axis to search.
        keepdims: Whether each reduced axis stays, with size 1.

    Returns:
        The indices, without the reduced axis unless `keepdims`.

    >>> int(argmax(jnp.array([7.0, jnp.nan, jnp.nan])))
    1
    """
    return _index_of_extreme("argmax", jnp.asarray(x), axis, keepdims, largest=True)


@jitted
def argmin(x: ArrayLike, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """The index of the first NaN, or else of the first minimum; in flattened `x` by default.

    Args:
        x: The input.
        axis: The axis to search.
        keepdims: Whether each reduced axis stays, with size 1.

    Returns:
        The indices, without the reduced axis unless `keepdims`.

    >>> int(argmin(jnp.array([0.0, -0.0, 1.0])))
    0
    """
    return _index_of_extreme("argmin", jnp.asarray(x), axis, keepdims, largest=False)


@jitted
def max_with_indices(x: ArrayLike, axis: int, *, keepdims: bool = False) -> Selection:
    """`amax` and `argmax`, as `torch.max(x, dim)`. The gradient goes to the chosen element.

    Args:
        x: The input.
        axis: The axis to work along.
        keepdims: Whether each reduced axis stays, with size 1.

    Returns:
        The named tuple `(values, indices)`, without the reduced axis unless `keepdims`.

    >>> [part.tolist() for part in max_with_indices(jnp.array([[1, 3, 3]]), 1)]
    [[3], [1]]
    """
    return _select("max_with_indices", jnp.asarray(x), axis, keepdims, largest=True)


@jitted
def min_with_indices(x: ArrayLike, axis: int, *, keepdims: bool = False) -> Selection:
    """`amin` and `argmin`, as `torch.min(x, dim)`. The gradient goes to the chosen element.

    Args:
        x: The input.
        axis: The axis to work along.
        keepdims: Whether each reduced axis stays, with size 1.

    Returns:
        The named tuple `(values, indices)`, without the reduced axis unless `keepdims`.

    >>> [part.tolist() for part in min_with_indices(jnp.array([[2, 1, 1]]), 1)]
    [[1], [1]]
    """
    return _select("min_with_indices", jnp.asarray(x), axis, keepdims, largest=False)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _pick(largest: bool, x: Array, y: Array) -> Array:
    return jnp.where(((x > y) if largest else (x < y)) | isnan(x), x, y)


@_pick.defjvp
def _(largest: bool, primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple:
    (x, y), (dx, dy) = primals, tangents
    result = _pick(largest, x, y)
    if not is_floating(result.dtype):
        return result, jnp.zeros(result.shape, jax.float0)
    x_loses, y_loses = (x < y, y < x) if largest else (x > y, y > x)
    total = jnp.where(x_loses, 0, dx) + jnp.where(y_loses, 0, dy)
    return result, jnp.where(x == y, total / 2, total)


def _extreme(name: str, x: Array, axis: Axes, keepdims: bool, *, largest: bool) -> Array:
    axes = reduced_axes(x, axis)
    require_elements(name, x, axes)
    reduce = functools.partial(jnp.max if largest else jnp.min, axis=axes, keepdims=True)
    result = keeping_nan(reduce, lax.stop_gradient(x), largest=largest)
    if is_floating(x.dtype):
        # Nothing equals a NaN result, so its share is 0 / 0, as in torch.
        hits = (x == result).astype(jnp.float32)
        shares = (hits / hits.sum(axes, keepdims=True)).astype(x.dtype)
        result = with_derivative_of((x * shares).sum(axes, keepdims=True), result)
    return result.reshape(reduced_shape(x, axes, keepdims))


def _index_of_extreme(
    name: str, x: Array, axis: int | None, keepdims: bool, *, largest: bool
) -> Array:
    axes = reduced_axes(x, axis)
    require_elements(name, x, axes)
    line, axis = along(x.ravel(), 0) if axis is None else along(x, axis)
    if has_key(line):
        line = to_key(line, nan_is_largest=largest)
    elif is_floating(line.dtype):
        hits = (line == _extreme(name, line, axis, True, largest=largest)) | isnan(line)
        line = hits if largest else ~hits
    index = (lax.argmax if largest else lax.argmin)(line, axis, positions(line, axis).dtype)
    return index.astype(widest_int()).reshape(reduced_shape(x, axes, keepdims))


def _select(name: str, x: Array, axis: int, keepdims: bool, *, largest: bool) -> Selection:
    shape = reduced_shape(x, reduced_axes(x, axis), keepdims)
    x, axis = along(x, axis)
    indices = _index_of_extreme(name, x, axis, True, largest=largest)
    values = taken_from(x, indices, axis, _extreme(name, x, axis, True, largest=largest))
    return Selection(values.reshape(shape), indices.reshape(shape))
