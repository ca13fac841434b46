"""Bags of embeddings."""

from typing import Literal, NamedTuple, get_args

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from xla_ops._dtypes import max_identity, min_identity
from xla_ops._jit import jitted_converting
from xla_ops._predicates import isnan
from xla_ops._promotion import widen

Mode = Literal["sum", "mean", "max"]


class Bags(NamedTuple):
    """The reduced bags, and what their backward pass needs."""

    output: Array
    bag_of_index: Array
    sizes: Array
    # For "max": the row of the table that each element of the output came from.
    chosen_rows: Array


@jitted_converting(list | tuple, "indices", "offsets")
def embedding_bag(
    table: ArrayLike,
    indices: ArrayLike,
    offsets: ArrayLike,
    mode: Mode = "mean",
    *,
    per_sample_weights: ArrayLike | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Array:
    """Reduce the rows `table[indices]` in bags that start at `offsets`. An empty bag gives 0.

    As on the CPU, "max" passes over a NaN unless it comes first in its bag.

    Args:
        table: One row for each index.
        indices: The rows of all the bags, in one line.
        offsets: Where each bag starts in `indices`.
        mode: "sum", "mean" or "max".
        per_sample_weights: A factor for each index, with "sum" only.
        include_last_offset: Whether `offsets` ends with the end of the last bag.
        padding_idx: An index that counts for nothing.

    Returns:
        A row for each bag.

    >>> table = jnp.array([[-4.0], [-2.0], [jnp.nan]])
    >>> embedding_bag(table, jnp.array([0, 1]), jnp.array([0, 2]), "max").tolist()
    [[-2.0], [0.0]]
    """
    table, indices, offsets = jnp.asarray(table), jnp.asarray(indices), jnp.asarray(offsets)
    if (table.ndim, indices.ndim, offsets.ndim) != (2, 1, 1):
        raise ValueError(
            "embedding_bag needs a matrix and two vectors, "
            f"got shapes {table.shape}, {indices.shape} and {offsets.shape}"
        )
    if mode not in get_args(Mode):
        raise ValueError(f"mode must be one of {', '.join(get_args(Mode))}, got {mode!r}")
    if per_sample_weights is not None and mode != "sum":
        raise ValueError(f"per_sample_weights needs mode 'sum', got {mode!r}")
    padding = -1 if padding_idx is None else padding_idx % len(table)
    return reduce_bags(
        table, indices, offsets, mode, per_sample_weights, include_last_offset, padding
    ).output


def reduce_bags(
    table: Array,
    indices: Array,
    offsets: Array,
    mode: Mode,
    weights: ArrayLike | None,
    include_last_offset: bool,
    padding_idx: Array | int,
) -> Bags:
    count = len(offsets) - include_last_offset
    starts = jnp.zeros(len(indices), np.int32).at[offsets].add(1, mode="drop")
    bag_of_index = lax.cumsum(starts) - 1
    bags = jnp.where(indices == padding_idx, count, bag_of_index)
    (rows,), dtype = widen(table.at[indices].get(mode="clip"))

    def each_bag(method: str, start: ArrayLike, values: Array) -> Array:
        into = jnp.full((count, *values.shape[1:]), start, values.dtype)
        return getattr(into.at[bags], method)(values, mode="drop")

    sizes = each_bag("add", 0, jnp.ones_like(bags))
    if mode != "max" or not len(indices):
        if weights is not None:
            rows *= jnp.asarray(weights, rows.dtype)[:, None]
        output = each_bag("add", 0, rows)
        if mode == "mean":
            output /= jnp.maximum(sizes, 1)[:, None].astype(rows.dtype)
        chosen = jnp.zeros(output.shape, np.int32) if mode == "max" else sizes
        return Bags(output.astype(dtype), bag_of_index, sizes, chosen)

    places = jnp.arange(len(indices), dtype=np.int32)
    is_first = each_bag("min", len(indices), places).at[bags].get(mode="clip") == places
    lowest, highest = max_identity(rows.dtype), min_identity(rows.dtype)
    stand_in = jnp.where(is_first, highest, lowest)[:, None]
    ranked = lax.stop_gradient(jnp.where(isnan(rows), stand_in, rows))
    is_peak = ranked == each_bag("max", lowest, ranked).at[bags].get(mode="clip")
    winners = each_bag("min", len(indices), jnp.where(is_peak, places[:, None], len(indices)))
    filled = (sizes > 0)[:, None]
    output = jnp.where(filled, jnp.take_along_axis(rows, winners, 0, mode="clip"), 0)
    chosen = jnp.where(filled, indices.at[winners].get(mode="clip"), 0)
    return Bags(output.astype(dtype), bag_of_index, sizes, chosen)


def bags_backward(
    grad: Array,
    indices: Array,
    bags: Bags,
    rows: int,
    mode: Mode,
    weights: Array | None,
    padding: Array | int,
) -> Array:
    """The gradient of a table of `rows` rows. `bags.output` is not read."""
    (grad,), dtype = widen(grad)
    table = jnp.zeros((rows, grad.shape[1]), grad.dtype)
    if not grad.size:
        return table.astype(dtype)
    sizes = bags.sizes[: len(grad), None]
    if mode == "max":
        columns = jnp.arange(grad.shape[1])
        return table.at[bags.chosen_rows, columns].add(jnp.where(sizes > 0, grad, 0)).astype(dtype)
    if mode == "mean":
        grad /= jnp.maximum(sizes, 1).astype(grad.dtype)
    shares = grad.at[bags.bag_of_index].get(mode="fill", fill_value=0)
    if weights is not None:
        shares *= weights.astype(grad.dtype)[:, None]
    targets = jnp.where(indices == padding, rows, indices)
    return table.at[targets].add(shares, mode="drop").astype(dtype)
