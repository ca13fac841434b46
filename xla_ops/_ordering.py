"""Sorting and searching. NaN is the largest value, -0.0 equals 0.0, and ties keep their order."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from xla_ops._arithmetic import signbit
from xla_ops._axes import along, positions, reduced_axes, reduced_shape, require_elements
from xla_ops._derivatives import taken_from
from xla_ops._dtypes import min_identity
from xla_ops._extremes import Selection
from xla_ops._jit import jitted
from xla_ops._keys import from_key, has_key, to_key
from xla_ops._predicates import isnan
from xla_ops._promotion import is_complex, is_floating, promote, widest_int

# Up to this many candidates, comparing with each is cheaper than sorting them.
_FEW = 32
# A TPU gathers elements one by one, so it selects from a short table, comparing with each entry.
_LONGEST_SELECT = 256


@jitted
def sort(x: ArrayLike, axis: int = -1, *, descending: bool = False) -> Selection:
    """A stable sort of `x`, with the indices that it came from.

    Args:
        x: The input.
        axis: The axis to work along.
        descending: Whether the largest comes first.

    Returns:
        The named tuple `(values, indices)`, both in the shape of `x`.

    >>> sort(jnp.array([-jnp.nan, 0.0, -0.0, -1.0])).indices.tolist()
    [3, 1, 2, 0]
    """
    shape = jnp.shape(x)
    x, axis = along(x, axis)
    if is_complex(x.dtype):
        raise TypeError(f"sort takes real input, got {x.dtype}")
    values, indices = _sorted(lax.stop_gradient(x), axis, descending)
    values = taken_from(x, indices, axis, values)
    return Selection(values.reshape(shape), indices.astype(widest_int()).reshape(shape))


@jitted
def topk(x: ArrayLike, k: int, axis: int = -1, *, largest: bool = True) -> Selection:
    """The `k` largest or smallest elements along `axis`, in order.

    Args:
        x: The input.
        k: How many to take.
        axis: The axis to work along.
        largest: Whether to take the largest elements, or else the smallest.

    Returns:
        The named tuple `(values, indices)`, both of length `k` along `axis`.

    >>> topk(jnp.array([1.0, jnp.inf, -jnp.nan]), 2).indices.tolist()
    [2, 1]
    """
    line, axis = along(x, axis)
    if not 0 <= k <= line.shape[axis]:
        raise ValueError(f"topk needs k from 0 to {line.shape[axis]}, got {k}")
    if has_key(line) and line.size > 1:
        # Only floats reach XLA's partial sort, so the keys go back to floats, with one NaN.
        ranks = from_key(to_key(line) if largest else -to_key(line), np.dtype(np.float32))
        ranks, indices = (
            jnp.moveaxis(p, -1, axis) for p in lax.top_k(jnp.moveaxis(ranks, axis, -1), k)
        )
        return _take(line, indices, axis, ranks if largest else -ranks)
    ranked = sort(x, axis, descending=largest)
    if not jnp.ndim(x):
        return ranked
    return Selection(*(lax.slice_in_dim(part, 0, k, axis=axis) for part in ranked))


@jitted
def kthvalue(x: ArrayLike, k: int, axis: int = -1, *, keepdims: bool = False) -> Selection:
    """The `k`-th smallest element along `axis`, counting from 1.

    Args:
        x: The input.
        k: The rank.
        axis: The axis to work along.
        keepdims: Whether each reduced axis stays, with size 1.

    Returns:
        The named tuple `(values, indices)`, without the reduced axis unless `keepdims`.

    >>> float(kthvalue(jnp.array([-jnp.nan, 5.0, 2.0]), 2).values)
    5.0
    """
    x = jnp.asarray(x)
    line, axis = along(x, axis)
    if not 1 <= k <= line.shape[axis]:
        raise ValueError(f"kthvalue needs k from 1 to {line.shape[axis]}, got {k}")
    shape = reduced_shape(x, [axis], keepdims)
    return Selection(*(part.reshape(shape) for part in _at_rank(line, k - 1, axis)))


@jitted
def median(x: ArrayLike, axis: int = -1, *, keepdims: bool = False) -> Selection:
    """The middle element along `axis`, the lower of two, or the first NaN if there is one.

    Args:
        x: The input.
        axis: The last by default, where torch with no `dim` reduces everything.
        keepdims: Whether each reduced axis stays, with size 1.

    Returns:
        The named tuple `(values, indices)`, without the reduced axis unless `keepdims`.

    >>> median(jnp.array([[4.0, 1.0], [1.0, jnp.nan]])).values.tolist()
    [1.0, nan]
    """
    return _middle("median", jnp.asarray(x), axis, keepdims, skip_nan=False)


@jitted
def nanmedian(x: ArrayLike, axis: int = -1, *, keepdims: bool = False) -> Selection:
    """`median` of the elements that are not NaN, or NaN if all are.

    Args:
        x: The input.
        axis: The last by default, where torch with no `dim` reduces everything.
        keepdims: Whether each reduced axis stays, with size 1.

    Returns:
        The named tuple `(values, indices)`, without the reduced axis unless `keepdims`.

    >>> float(nanmedian(jnp.array([3.0, jnp.nan, 1.0, 2.0])).values)
    2.0
    """
    return _middle("nanmedian", jnp.asarray(x), axis, keepdims, skip_nan=True)


@jitted
def searchsorted(boundaries: ArrayLike, x: ArrayLike, *, right: bool = False) -> Array:
    """Where `x` would go in the last axis of `boundaries`: before its equals, or after them.

    `boundaries` has one axis, or the leading axes of `x`. NaN goes last.

    Args:
        boundaries: Values in rising order.
        x: The values to place.
        right: Whether a value goes after its equals.

    Returns:
        Indices in the shape of `x`.

    >>> searchsorted(jnp.array([1.0, 2.0, 2.0]), jnp.array([2.0, jnp.nan]), right=True).tolist()
    [3, 3]
    """
    boundaries, x = promote(boundaries, x)
    if boundaries.ndim != 1 and (not boundaries.ndim or boundaries.shape[:-1] != x.shape[:-1]):
        raise ValueError(
            "searchsorted needs boundaries with one axis or with the leading axes of x, "
            f"got shapes {boundaries.shape} and {x.shape}"
        )
    length = boundaries.shape[-1]

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        start, end = bounds
        middle = start + ((end - start) >> 1)
        pivot = _look_up(boundaries, middle)
        stay = (pivot > x if right else pivot >= x) | (start == end)
        return jnp.where(stay, start, middle + 1), jnp.where(stay, middle, end)

    start = jnp.zeros_like(x, np.int32)
    if length and x.size:
        start, _ = lax.fori_loop(0, length.bit_length(), halve, (start, start + length))
    return start.astype(widest_int())


@jitted
def isin(x: ArrayLike, candidates: ArrayLike) -> Array:
    """Where `x` equals one of `candidates`. NaN never does.

    Args:
        x: The input.
        candidates: The values to look for, in any shape.

    Returns:
        A bool array in the shape of `x`.

    >>> isin(jnp.array([2.0, jnp.nan]), jnp.array([jnp.nan, 2.0])).tolist()
    [True, False]
    """
    x, candidates = promote(x, candidates)
    candidates = candidates.ravel()
    if candidates.size <= _FEW:
        return (x[..., None] == candidates).any(-1)
    ranked = sort(candidates).values
    found = searchsorted(jnp.where(isnan(ranked), min_identity(x.dtype), ranked), x)
    return _look_up(ranked, jnp.minimum(found, len(ranked) - 1).astype(np.int32)) == x


def _look_up(table: Array, places: Array) -> Array:
    """The entries at `places` in the last axis of `table`, which has one axis or theirs."""

    def gather() -> Array:
        if table.ndim == 1:
            return table.at[places].get(mode="clip")
        return jnp.take_along_axis(table, places, -1, mode="clip")

    def select() -> Array:
        chosen = places[..., None] == lax.iota(np.int32, table.shape[-1])
        rows = table if table.ndim == 1 else table[..., None, :]
        return jnp.where(chosen, rows, np.zeros((), table.dtype)).sum(-1, table.dtype)

    if table.shape[-1] > _LONGEST_SELECT:
        return gather()
    return lax.platform_dependent(tpu=select, default=gather)


def _sorted(x: Array, axis: int, descending: bool) -> tuple[Array, Array]:
    indices = positions(x, axis)
    if has_key(x):
        # The key drops the sign of zero and NaN. It rides in the index, to spare a third operand.
        tagged = indices.astype(np.uint32) << 1 | signbit(x)
        key = -to_key(x) if descending else to_key(x)
        key, tagged = lax.sort((key, tagged), axis, num_keys=1)
        magnitude = from_key(jnp.abs(key), np.dtype(np.float32))
        return jnp.where(tagged & 1, -magnitude, magnitude).astype(x.dtype), tagged >> 1
    if not descending:
        values, indices = lax.sort((x, indices), axis, num_keys=1)
    elif is_floating(x.dtype):
        _, values, indices = lax.sort((~isnan(x), -x, indices), axis, num_keys=2)
        values = -values
    else:
        values, indices = lax.sort((~x, indices), axis, num_keys=1)
        values = ~values
    return values, indices


def _middle(name: str, x: Array, axis: int, keepdims: bool, *, skip_nan: bool) -> Selection:
    axes = reduced_axes(x, axis)
    require_elements(name, x, axes)
    line, axis = along(x, axis)
    length = line.shape[axis]
    numbers = (~isnan(line)).sum(axis, keepdims=True, dtype=np.int32)
    if skip_nan:
        rank = (jnp.where(numbers > 0, numbers, length) - 1) >> 1
    else:
        rank = jnp.where(numbers < length, numbers, (length - 1) // 2)
    shape = reduced_shape(x, axes, keepdims)
    return Selection(*(part.reshape(shape) for part in _at_rank(line, rank, axis)))


def _at_rank(x: Array, rank: ArrayLike, axis: int) -> Selection:
    """The element that a stable sort would put at `rank`, counting from 0."""
    rank = jnp.broadcast_to(jnp.asarray(rank, np.int32), reduced_shape(x, [axis], True))
    if not has_key(x):
        return Selection(*(jnp.take_along_axis(p, rank, axis, mode="clip") for p in sort(x, axis)))

    def count(mask: Array) -> Array:
        return mask.sum(axis, np.int32, keepdims=True)

    def bit_by_bit(numbers: Array, rank: Array, bits: int) -> Array:
        def refine(step: Array, found: Array) -> Array:
            trial = found | (np.uint32(1 << bits - 1) >> step.astype(np.uint32))
            return jnp.where(count(numbers < trial) <= rank, trial, found)

        return lax.fori_loop(np.int32(0), np.int32(bits), refine, jnp.zeros_like(rank, np.uint32))

    keys = to_key(x).astype(np.uint32) ^ np.uint32(1 << 31)
    key = bit_by_bit(keys, rank, 32)
    ties = jnp.where(keys == key, positions(x, axis), x.shape[axis]).astype(np.uint32)
    index = bit_by_bit(ties, rank - count(keys < key), x.shape[axis].bit_length())
    value = from_key((key ^ np.uint32(1 << 31)).astype(np.int32), x.dtype)
    return _take(x, index.astype(np.int32), axis, value)


def _take(x: Array, indices: Array, axis: int, from_keys: Array) -> Selection:
    """The values `from_keys` spare a TPU a slow gather, but have lost the sign of a zero."""
    values = lax.platform_dependent(
        tpu=lambda: taken_from(x, indices, axis, from_keys.astype(x.dtype)),
        default=lambda: jnp.take_along_axis(x, indices, axis, mode="clip"),
    )
    return Selection(values, indices.astype(widest_int()))
