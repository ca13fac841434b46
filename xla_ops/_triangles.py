"""The places of a matrix's triangle, row by row. The matrix has fewer than `MOST_ELEMENTS`."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

MOST_ELEMENTS = 2**30


def count_of(rows: int, columns: int, offset: int) -> int:
    """How many elements lie on or below the diagonal `offset`."""

    def below(diagonal: int) -> int:  # in a matrix with endless columns, up to its last row
        last, skipped = max(rows + diagonal, 0), max(diagonal, 0)
        return (last * (last + 1) - skipped * (skipped + 1)) // 2

    return below(offset) - below(offset - columns)


def indices(
    like: Array, rows: Array, columns: Array, offset: Array, count: int, upper: bool
) -> Array:
    """The `count` rows and columns of the lower triangle, in the dtype of `like`.

    With `upper`, they are those that it has once the matrix is turned half way round.
    """
    rows, columns, offset = (number.astype(np.int32) for number in (rows, columns, offset))
    place = lax.iota(np.int32, count)
    place = count - 1 - place if upper else place
    first = jnp.clip(offset + 1, 1, columns)  # the length of the first row that has any

    def start_of(row: Array) -> Array:
        return row * first + row * (row - 1) // 2

    # Each row is longer by one, until they are full. The root may be one off.
    growing = jnp.minimum(columns - first, rows)
    linear, constant = first.astype(np.float32) - 0.5, 2 * place.astype(np.float32)
    row = (constant / (jnp.sqrt(linear * linear + constant) + linear)).astype(np.int32)
    row += (start_of(row + 1) <= place).astype(np.int32) - (start_of(row) > place)
    rest = place - start_of(growing)
    column = jnp.where(rest < 0, place - start_of(row), rest % columns)
    row = jnp.where(rest < 0, row, growing + rest // columns) + jnp.maximum(-offset, 0)
    pair = (rows - 1 - row, columns - 1 - column) if upper else (row, column)
    return jnp.stack(pair).astype(like.dtype)
