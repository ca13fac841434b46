"""Reducing elements into the slots that their indices name. An index out of range is dropped."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from xla_ops._axes import along, positions
from xla_ops._derivatives import with_derivative_of
from xla_ops._division import floor_divide
from xla_ops._dtypes import max_identity, min_identity
from xla_ops._jit import jitted_converting
from xla_ops._keys import keeping_nan
from xla_ops._promotion import is_exact, promote, widen

Reduce = Literal["sum", "prod", "mean", "amax", "amin"]
# A TPU scatters single elements slowly, so short axes compare every slot with every index instead.
# This bounds the comparisons for each element of the larger array.
_MOST_COMPARISONS = 64


@jitted_converting(np.generic, "source")
def scatter_reduce(
    x: ArrayLike,
    axis: int,
    index: ArrayLike,
    source: ArrayLike,
    reduce: Reduce,
    *,
    include_self: bool = True,
) -> Array:
    """Reduce each element of `source` into `x`, at its own place but for `index` along `axis`.

    Without `include_self`, a slot that receives anything starts from the true identity. NaN wins
    "amax" and "amin", and an integer "mean" is floored. JAX has no derivative for "prod".

    Args:
        x: The input.
        axis: The axis to work along.
        index: The slots along `axis`. One that is out of range is dropped.
        source: What is reduced into `x`.
        reduce: "sum", "prod", "mean", "amax" or "amin".
        include_self: Whether a slot that receives anything keeps its own value among them.

    Returns:
        An array in the shape of `x`.

    >>> source = jnp.array([jnp.nan, 2.0, -jnp.inf])
    >>> scatter_reduce(jnp.zeros(3), 0, jnp.array([0, 0, 1]), source, "amax", include_self=False)
    Array([ nan, -inf,   0.], dtype=float32)
    """
    return _by_elements(x, axis, index, source, partial(_reduce_into, reduce, include_self))


def overwrite(x: Array, axis: int, index: Array, source: Array) -> Array:
    """`torch.scatter`. Of the elements that share a slot one stays: on the CPU, the last."""
    return _by_elements(x, axis, index, source, lambda scatter, *arrays: scatter("set", *arrays))


def is_dense(slots: int, indices: int) -> bool:
    """Whether torch_xla, on a TPU, compares every slot with every index, however many they are."""
    return 100 * indices >= slots


def _by_elements(
    x: ArrayLike, axis: int, index: ArrayLike, source: ArrayLike, write: Callable[..., Array]
) -> Array:
    """`write(scatter, x, source)`, with a `scatter` that sends each element to its own slot."""
    shape = jnp.shape(x)
    x, axis = along(x, axis)
    index, source = _indices("scatter_reduce", index), jnp.atleast_1d(source)
    if not index.size:
        return x.reshape(shape)
    if not x.ndim == index.ndim == source.ndim or np.greater(index.shape, source.shape).any():
        raise ValueError(
            "scatter_reduce needs arrays of one rank, and an index no larger than the source; "
            f"got x {x.shape}, index {index.shape} and source {source.shape}"
        )
    source = lax.slice(source, (0,) * index.ndim, index.shape)
    # As batch axes of the scatter, these stay sharded; as coordinates, they would be gathered.
    shared = [a for a in range(x.ndim) if a != axis and index.shape[a] == x.shape[a]]

    def sparse(x: Array, index: Array, source: Array) -> Array:
        slots = list(jnp.indices(index.shape, index.dtype, sparse=True))
        slots[axis - sum(a < axis for a in shared)] = index
        return write(partial(_scatter_at, tuple(slots)), x, source)

    def dense(x: Array, index: Array, source: Array) -> Array:
        frozen = lax.stop_gradient((x, source))
        value = write(partial(_scatter_by_comparing, axis, index), *frozen)
        return with_derivative_of(batched(x, index, source), value)

    batched = sparse
    for a in shared:
        batched = jax.vmap(batched, a, a)
    too_many = x.size * index.shape[axis] > _MOST_COMPARISONS * max(x.size, index.size)
    if too_many or not is_dense(x.size, index.size):
        return batched(x, index, source).reshape(shape)
    return lax.platform_dependent(x, index, source, tpu=dense, default=batched).reshape(shape)


def _scatter_at(slots: Any, method: str, into: Array, updates: ArrayLike) -> Array:
    return getattr(into.at[slots], method)(updates, mode="drop", wrap_negative_indices=False)


def _scatter_by_comparing(
    axis: int, index: Array, method: str, into: Array, updates: ArrayLike
) -> Array:
    """The slots lie along `axis`, and the indices that are reduced into them along the next."""
    edges = [(0, 0 if a == axis else size - index.shape[a]) for a, size in enumerate(into.shape)]
    updates = jnp.broadcast_to(jnp.asarray(updates, into.dtype), index.shape)
    index = jnp.clip(index, -1, into.shape[axis]).astype(np.int32)
    index, updates = jnp.pad(index, edges, constant_values=-1), jnp.pad(updates, edges)
    index, updates = (jnp.expand_dims(array, axis) for array in (index, updates))
    hits = index == jnp.expand_dims(positions(into, axis), axis + 1)
    if method == "set":
        turns = positions(hits, axis + 1)
        last = jnp.where(hits, turns, -1).max(axis + 1, keepdims=True)
        written = jnp.where(turns == last, updates, np.zeros((), into.dtype))
        return jnp.where(last.squeeze(axis + 1) < 0, into, written.sum(axis + 1, into.dtype))
    combine = {"add": lax.add, "multiply": lax.mul, "max": lax.max, "min": lax.min}[method]
    start = _identity(method, into.dtype)
    return combine(into, lax.reduce(jnp.where(hits, updates, start), start, combine, [axis + 1]))


@jitted_converting(np.generic, "source")
def index_reduce(
    x: ArrayLike,
    axis: int,
    index: ArrayLike,
    source: ArrayLike,
    reduce: Reduce,
    *,
    include_self: bool = True,
) -> Array:
    """Reduce slice `i` of `source` into slice `index[i]` of `x`, by `scatter_reduce`'s rules.

    Args:
        x: The input.
        axis: The axis to work along.
        index: The slots along `axis`. One that is out of range is dropped.
        source: What is reduced into `x`.
        reduce: "sum", "prod", "mean", "amax" or "amin".
        include_self: Whether a slot that receives anything keeps its own value among them.

    Returns:
        An array in the shape of `x`.

    >>> index_reduce(jnp.ones(2), 0, jnp.array([1, 1]), jnp.array([2.0, 6.0]), "mean").tolist()
    [1.0, 3.0]
    """
    shape = jnp.shape(x)
    x, axis = along(x, axis)
    index, source = _indices("index_reduce", index), jnp.atleast_1d(source)
    if source.shape != x.shape[:axis] + index.shape + x.shape[axis + 1 :]:
        raise ValueError(
            "index_reduce needs one slice of the source for each index; "
            f"got x {x.shape}, index {index.shape} and source {source.shape} along axis {axis}"
        )
    scatter = partial(_scatter_at, (slice(None),) * axis + (index,))
    return _reduce_into(reduce, include_self, scatter, x, source).reshape(shape)


def _indices(name: str, index: ArrayLike) -> Array:
    index = jnp.atleast_1d(index)
    if not jnp.issubdtype(index.dtype, jnp.integer) and index.size:
        raise TypeError(f"{name} takes integer indices, got {index.dtype}")
    return index.astype(jnp.promote_types(index.dtype, np.int32))


def _identity(method: str, dtype: np.dtype) -> Any:
    limit = {"max": max_identity, "min": min_identity}.get(method)
    return limit(dtype) if limit else dtype.type(method == "multiply")


def _reduce_into(
    reduce: Reduce, include_self: bool, scatter: Callable[..., Array], x: Array, source: Array
) -> Array:
    if reduce not in get_args(Reduce):
        raise ValueError(f"reduce must be one of {', '.join(get_args(Reduce))}, got {reduce!r}")
    (x, source), dtype = widen(*promote(x, source))
    if dtype == jnp.bool_:
        reduce = "amin" if reduce in ("prod", "amin") else "amax"
        x, source = x.astype(np.int8), source.astype(np.int8)
    method = {"prod": "multiply", "amax": "max", "amin": "min"}.get(reduce, "add")
    if not include_self:
        x = scatter("set", x, _identity(method, x.dtype))
    if method in ("max", "min"):
        result = keeping_nan(partial(scatter, method), x, source, largest=method == "max")
    else:
        result = scatter(method, x, source)
    if reduce == "mean":
        counts = jnp.maximum(scatter("add", jnp.full(x.shape, include_self, np.int32), 1), 1)
        result = (
            floor_divide(result, counts) if is_exact(dtype) else result / counts.astype(x.dtype)
        )
    return result.astype(dtype)
