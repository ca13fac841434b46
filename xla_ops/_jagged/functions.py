"""Jagged arrays: rows of different lengths, stored end to end along the first axis of `values`.

Row `i` is `values[offsets[i]:offsets[i + 1]]`, or, given `lengths`, the `lengths[i]` values from
`offsets[i]` on. Each row gets what torch gives for it alone as a dense tensor. Offsets and lengths
may be traced. Lists and NumPy arrays are checked; JAX arrays are never read, and are clamped.
"""

import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from xla_ops._dtypes import clamped_on_host, saturating_cast
from xla_ops._extremes import Selection
from xla_ops._jagged import reductions
from xla_ops._jagged.checks import Integers, Vector, checked_layout, checked_values
from xla_ops._jagged.rows import Rows, column, positions, take
from xla_ops._jit import jitted, naming_static_arguments
from xla_ops._promotion import is_complex


def jagged_amax(values: ArrayLike, offsets: Integers, *, lengths: Integers | None = None) -> Array:
    """The maximum of each row `values[offsets[i]:offsets[i + 1]]`.

    A row that holds NaN gives NaN, and an empty row `max_identity`. Ties share the gradient.
    With `lengths`, row `i` is only the first `lengths[i]` values from `offsets[i]`.

    Args:
        values: All the rows, one after another along axis 0.
        offsets: Where each row starts, and then where the last one ends.
        lengths: Each row's length, if rows stop short of the next offset.

    Returns:
        An array with an entry for each row along axis 0.

    >>> jagged_amax(jnp.array([-3.0, -1.0, jnp.nan, 2.0]), [0, 2, 2, 4]).tolist()
    [-1.0, -inf, nan]
    """
    return _by_rows("jagged_amax", reductions.extreme, values, offsets, lengths, True)


def jagged_amin(values: ArrayLike, offsets: Integers, *, lengths: Integers | None = None) -> Array:
    """The minimum of each row, as in `jagged_amax`. An empty row gives `min_identity`.

    Args:
        values: All the rows, one after another along axis 0.
        offsets: Where each row starts, and then where the last one ends.
        lengths: Each row's length, if rows stop short of the next offset.

    Returns:
        An array with an entry for each row along axis 0.

    >>> jagged_amin(jnp.array([5, 3, 9], jnp.uint8), [0, 2, 2, 3]).tolist()
    [3, 255, 9]
    """
    return _by_rows("jagged_amin", reductions.extreme, values, offsets, lengths, False)


def jagged_argmax(
    values: ArrayLike, offsets: Integers, *, lengths: Integers | None = None
) -> Array:
    """The index within each row of its first NaN, or else its first maximum; 0 for an empty row.

    Args:
        values: All the rows, one after another along axis 0.
        offsets: Where each row starts, and then where the last one ends.
        lengths: Each row's length, if rows stop short of the next offset.

    Returns:
        An array with an entry for each row along axis 0.

    >>> jagged_argmax(jnp.array([1.0, 7.0, 7.0, 9.0, jnp.nan]), [0, 3, 3, 5]).tolist()
    [1, 0, 1]
    """
    return _by_rows("jagged_argmax", reductions.arg_extreme, values, offsets, lengths, True)


def jagged_argmin(
    values: ArrayLike, offsets: Integers, *, lengths: Integers | None = None
) -> Array:
    """The index within each row of its first NaN, or else its first minimum; 0 for an empty row.

    Args:
        values: All the rows, one after another along axis 0.
        offsets: Where each row starts, and then where the last one ends.
        lengths: Each row's length, if rows stop short of the next offset.

    Returns:
        An array with an entry for each row along axis 0.

    >>> jagged_argmin(jnp.array([4, 2, 0, 8, 6]), [0, 3, 5], lengths=[2, 2]).tolist()
    [1, 1]
    """
    return _by_rows("jagged_argmin", reductions.arg_extreme, values, offsets, lengths, False)


def jagged_max(
    values: ArrayLike, offsets: Integers, *, lengths: Integers | None = None
) -> Selection:
    """`jagged_amax` and `jagged_argmax` together. The gradient goes to the indexed value alone.

    Args:
        values: All the rows, one after another along axis 0.
        offsets: Where each row starts, and then where the last one ends.
        lengths: Each row's length, if rows stop short of the next offset.

    Returns:
        The named tuple `(values, indices)`, with an entry for each row.

    >>> maxima, indices = jagged_max(jnp.array([1, 7, 7, -2], jnp.int8), [0, 3, 4, 4])
    >>> maxima.tolist(), indices.tolist()
    ([7, -2, -128], [1, 0, 0])
    """
    return _by_rows("jagged_max", reductions.extreme_with_index, values, offsets, lengths, True)


def jagged_min(
    values: ArrayLike, offsets: Integers, *, lengths: Integers | None = None
) -> Selection:
    """`jagged_amin` and `jagged_argmin` together. The gradient goes to the indexed value alone.

    Args:
        values: All the rows, one after another along axis 0.
        offsets: Where each row starts, and then where the last one ends.
        lengths: Each row's length, if rows stop short of the next offset.

    Returns:
        The named tuple `(values, indices)`, with an entry for each row.

    >>> minima, indices = jagged_min(jnp.array([True, False, True]), [0, 2, 3])
    >>> minima.tolist(), indices.tolist()
    ([False, True], [1, 0])
    """
    return _by_rows("jagged_min", reductions.extreme_with_index, values, offsets, lengths, False)


@naming_static_arguments
def jagged_sum(
    values: ArrayLike,
    offsets: Integers,
    *,
    lengths: Integers | None = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """The sum of each row, after a cast to `dtype`; 0 for an empty row.

    By default integers and bool total in int64 (int32 while JAX has x64 off). 16-bit floats are
    added in float32 and rounded once.

    Args:
        values: All the rows, one after another along axis 0.
        offsets: Where each row starts, and then where the last one ends.
        lengths: Each row's length, if rows stop short of the next offset.
        dtype: The result's dtype. By default integers and bool give the widest integer, and floats
            stay.

    Returns:
        An array with an entry for each row along axis 0.

    >>> jagged_sum(jnp.array([100, 100, 5], jnp.int8), [0, 2, 2, 3]).tolist()
    [200, 0, 5]
    """
    dtype = None if dtype is None else jnp.result_type(dtype)
    return _by_rows("jagged_sum", reductions.total, values, offsets, lengths, dtype, real=False)


def jagged_mean(values: ArrayLike, offsets: Integers, *, lengths: Integers | None = None) -> Array:
    """The mean of each row; NaN for an empty row. Integers and bool give float32.

    Args:
        values: All the rows, one after another along axis 0.
        offsets: Where each row starts, and then where the last one ends.
        lengths: Each row's length, if rows stop short of the next offset.

    Returns:
        An array with an entry for each row along axis 0.

    >>> jagged_mean(jnp.array([6e4, 6e4, 1.0], jnp.float16), [0, 2, 2, 3]).tolist()
    [60000.0, nan, 1.0]
    """
    return _by_rows("jagged_mean", reductions.mean, values, offsets, lengths, real=False)


def jagged_logsumexp(
    values: ArrayLike, offsets: Integers, *, lengths: Integers | None = None
) -> Array:
    """`log(sum(exp(row)))` of each row, without overflow. Integers and bool give float32.

    A row that is empty or all -inf gives -inf.

    Args:
        values: All the rows, one after another along axis 0.
        offsets: Where each row starts, and then where the last one ends.
        lengths: Each row's length, if rows stop short of the next offset.

    Returns:
        An array with an entry for each row along axis 0.

    >>> jagged_logsumexp(jnp.array([1000.0, 0.0, -jnp.inf]), [0, 2, 3, 3]).tolist()
    [1000.0, -inf, -inf]
    """
    return _by_rows("jagged_logsumexp", reductions.logsumexp, values, offsets, lengths)


def jagged_softmax(
    values: ArrayLike, offsets: Integers, *, lengths: Integers | None = None
) -> Array:
    """The softmax of each row, laid out like `values`. Integers and bool give float32.

    A row that is all -inf, or holds NaN or +inf, becomes NaN. Values in no row become 0.

    Args:
        values: All the rows, one after another along axis 0.
        offsets: Where each row starts, and then where the last one ends.
        lengths: Each row's length, if rows stop short of the next offset.

    Returns:
        An array in the shape of `values`.

    >>> jagged_softmax(jnp.array([9.0, 9.0, -jnp.inf, 3.0]), [0, 3, 4]).tolist()
    [0.5, 0.5, 0.0, 1.0]
    """
    return _by_rows("jagged_softmax", reductions.softmax, values, offsets, lengths)


@naming_static_arguments
def jagged_to_padded(
    values: ArrayLike,
    offsets: Integers,
    padding: ArrayLike = 0,
    *,
    lengths: Integers | None = None,
    max_length: int | None = None,
) -> Array:
    """The rows as an array of shape `(rows, max_length, ...)`, filled out with `padding`.

    Longer rows are cut. `max_length` defaults to the longest row if the lengths are known on the
    host. `padding` may be traced. It is exact if the dtype holds it, and otherwise goes through
    `saturating_cast`, so -inf pads integers with their lowest value.

    Args:
        values: All the rows, one after another along axis 0.
        offsets: Where each row starts, and then where the last one ends.
        padding: What follows each row.
        lengths: Each row's length, if rows stop short of the next offset.
        max_length: The width of the result.

    Returns:
        The padded array.

    >>> jagged_to_padded(jnp.array([1, 2, 3]), [0, 2, 3], 2**31 - 1).tolist()
    [[1, 2], [3, 2147483647]]
    """
    name = "jagged_to_padded"
    values = checked_values(name, values)
    offsets, lengths = checked_layout(name, offsets, lengths, len(values))
    if max_length is None:
        known = _on_host(name, "max_length", offsets if lengths is None else lengths)
        max_length = (np.diff(known) if lengths is None else known).max(initial=0)
    if np.ndim(padding):
        raise ValueError(f"{name} needs a scalar for padding, got shape {np.shape(padding)}")
    if is_complex(values.dtype):
        padding = jnp.asarray(padding, values.dtype)
    else:
        padding = jnp.asarray(clamped_on_host(padding, values.dtype))
    return _pad(values, offsets, lengths, padding, _size(name, "max_length", max_length))


@naming_static_arguments
def jagged_from_padded(
    padded: ArrayLike,
    offsets: Integers,
    *,
    lengths: Integers | None = None,
    total_length: int | None = None,
) -> Array:
    """The `total_length` values whose rows are the starts of the rows of `padded`.

    `total_length` defaults to the end of the last row if that is known on the host. Values in no
    row, or beyond the width of `padded`, are 0.

    Args:
        padded: An array of shape `(rows, width, ...)`.
        offsets: Where each row starts, and then where the last one ends.
        lengths: Each row's length, if rows stop short of the next offset.
        total_length: The length of the result.

    Returns:
        An array of shape `(total_length, ...)`.

    >>> jagged_from_padded(jnp.array([[1, 2], [3, -1]]), [0, 2, 3]).tolist()
    [1, 2, 3]
    """
    name = "jagged_from_padded"
    padded = checked_values(name, padded, ndim=2)
    size = None if total_length is None else _size(name, "total_length", total_length)
    offsets, lengths = checked_layout(name, offsets, lengths, size)
    if len(padded) != len(offsets) - 1:
        raise ValueError(f"{name} got {len(padded)} padded rows but offsets for {len(offsets) - 1}")
    if size is None:
        size = int(_on_host(name, "total_length", offsets)[-1])
        if lengths is not None and len(lengths):
            size = max(size, int(offsets[-2]) + int(_on_host(name, "total_length", lengths)[-1]))
    return _unpad(padded, offsets, lengths, size)


@jitted
def _pad(
    values: Array, offsets: Vector, lengths: Vector | None, padding: Array, width: int
) -> Array:
    if not is_complex(values.dtype):
        padding = saturating_cast(padding, values.dtype)
    rows = Rows.of(offsets, lengths, len(values))
    steps = positions(width)[None]
    gathered = take(values, rows.starts[:, None] + steps)
    return jnp.where(column(steps < rows.lengths[:, None], gathered), gathered, padding)


@jitted
def _unpad(padded: Array, offsets: Vector, lengths: Vector | None, size: int) -> Array:
    rows = Rows.of(offsets, lengths, size)
    if not padded.size:
        return jnp.zeros((len(rows.ids), *padded.shape[2:]), padded.dtype)
    steps = positions(len(rows.ids)) - rows.spread(rows.starts)
    gathered = padded.at[rows.ids, steps].get(mode="clip")
    present = rows.inside & (steps < padded.shape[1])
    return jnp.where(column(present, gathered), gathered, jnp.zeros_like(gathered))


def _by_rows(
    name: str,
    reduction: Callable[..., Any],
    values: ArrayLike,
    offsets: Integers,
    lengths: Integers | None,
    *options: Any,
    real: bool = True,
) -> Any:
    values = checked_values(name, values, real=real)
    return _reduce(values, *checked_layout(name, offsets, lengths, len(values)), reduction, options)


@jitted
def _reduce(
    values: Array,
    offsets: Vector,
    lengths: Vector | None,
    reduction: Callable[..., Any],
    options: tuple[Any, ...],
) -> Any:
    return reduction(values, Rows.of(offsets, lengths, len(values)), *options)


def _on_host(name: str, option: str, vector: Array | np.ndarray) -> np.ndarray:
    if isinstance(vector, Array):
        raise TypeError(
            f"{name} needs {option} when offsets or lengths are on the device, "
            "because it decides the shape of the result"
        )
    return vector


def _size(name: str, option: str, size: int) -> int:
    if operator.index(size) < 0:
        raise ValueError(f"{name} needs a {option} of 0 or more, got {size}")
    return operator.index(size)
