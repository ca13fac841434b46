"""Matrix products over groups of rows, as in a mixture of experts.

The groups' ends are data, so a loop walks each group in tiles of one size. It reads the group's
matrix where it lies: one batched product of all tiles would need a copy of it for each.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# Enough rows that a TPU takes longer to multiply by a matrix than to read it.
_LONGEST_TILE = 512


def grouped_product(left: Array, right: Array, ends: Array, precision: str) -> Array:
    """`left @ right` for each group. Rows in no group, which the CPU leaves unset, are 0.

    With a stack of matrices on one side, the groups are of the other's rows or columns. With two
    matrices they are of the axis that is summed, and the result is a stack.
    """
    if left.ndim == 3:
        return grouped_product(right.T, left.mT, ends, precision).T
    stack = (len(ends),) * (right.ndim == 2)
    result = jnp.zeros((*stack, len(left), right.shape[-1]), left.dtype)
    if not (result.size and left.size and len(ends)):
        return result
    length = left.shape[len(stack)]
    size = min(-(-length // len(ends)), _LONGEST_TILE)
    bounds = jnp.pad(ends.clip(0, length).astype(np.int32), (1, 0))

    def times(a: Array, b: Array) -> Array:
        return jnp.dot(a, b, precision=precision, preferred_element_type=np.float32)

    def tile(x: Array, first: Array, axis: int = 0) -> Array:
        return lax.dynamic_slice_in_dim(x, first, size, axis)

    def over_tiles(group: Array, step: Callable[..., Array], value: Array) -> Array:
        start, end = bounds[group], bounds[group + 1]

        def visit(turn: Array, value: Array) -> Array:
            wanted = start + turn * size
            first = jnp.minimum(wanted, length - size)
            rows = first + lax.iota(np.int32, size)[:, None]
            return step(first, (rows >= wanted) & (rows < end), value)

        return lax.fori_loop(np.int32(0), (end - start + size - 1) // size, visit, value)

    def multiply_rows(group: Array, result: Array) -> Array:
        def write(first: Array, inside: Array, result: Array) -> Array:
            product = times(tile(left, first), right[group]).astype(result.dtype)
            product = jnp.where(inside, product, tile(result, first))
            return lax.dynamic_update_slice_in_dim(result, product, first, 0)

        return over_tiles(group, write, result)

    def sum_products(group: Array, result: Array) -> Array:
        def add(first: Array, inside: Array, total: Array) -> Array:
            columns = jnp.where(inside.T, tile(left, first, 1), 0)
            return total + times(columns, jnp.where(inside, tile(right, first), 0))

        total = over_tiles(group, add, jnp.zeros(result.shape[1:], np.float32))
        return lax.dynamic_update_index_in_dim(result, total.astype(result.dtype), group, 0)

    step = sum_products if stack else multiply_rows
    return lax.fori_loop(np.int32(0), np.int32(len(ends)), step, result)
