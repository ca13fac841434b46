"""LU and Cholesky factors, what they say about a matrix, and the systems that they solve."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xla_ops._norms import vector_norm
from xla_ops._promotion import accumulator

Index = Array | int

# A wider matrix is worked through in blocks of these columns, and a product updates the rest.
_BLOCK = 64


def slogdet(a: Array, /) -> tuple[Array, Array, Array, Array]:
    """Also the factors and swaps for torch's derivative: of the transpose, if `a` is real."""
    lu, swaps = _factor(a if jnp.iscomplexobj(a) else a.mT)
    pivots = _signed_pivots(lu, swaps)
    sign, logarithm = jnp.sign(pivots).prod(-1), jnp.log(jnp.abs(pivots)).sum(-1)
    return sign.astype(a.dtype), logarithm.astype(a.real.dtype), lu.astype(a.dtype), swaps + 1


def det(a: Array, /) -> tuple[Array, Array, Array]:
    """Of a real matrix, with the factors and swaps of its transpose."""
    lu, swaps = _factor(a.mT)
    return _signed_pivots(lu, swaps).prod(-1), lu, swaps + 1


def solve(a: Array, b: Array, left: bool) -> tuple[Array, Array, Array, Array]:
    """The real `x` in `a @ x = b`, or unless `left` in `x @ a = b`.

    Also the factors and swaps of the transpose of `a`, and the first pivot that is 0.
    """
    lu, swaps = _factor(a.mT)
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    x = lu_solve(lu, swaps + 1, b[..., None] if is_vector else b, left, True)
    return x[..., 0] if is_vector else x, lu, swaps + 1, _first_zero(lu)


def lu_solve(lu: Array, swaps: Array, b: Array, left: bool, transposed: bool, /) -> Array:
    """`solve` for the real matrix that has these factors, and these swaps counted from 1."""
    if not left:
        return lu_solve(lu, swaps, b.mT, True, not transposed).mT
    b = jnp.broadcast_to(b, (*jnp.broadcast_shapes(lu.shape[:-2], b.shape[:-2]), *b.shape[-2:]))
    if not b.size:
        return b
    size = lu.shape[-1]
    if transposed:
        b = _substitute(lu.mT, b, lower=True, unit=False)
        b = _substitute(lu.mT, b, lower=False, unit=True)
        return _swapped(b, swaps - 1, 0, size, undo=True)
    b = _substitute(lu, _swapped(b, swaps - 1, 0, size), lower=True, unit=True)
    return _substitute(lu, b, lower=False, unit=False)


def first_zero_pivot(a: Array, inverse: Array) -> Array:
    """Counted from 1, or 0 if there is none. The CPU factors the transpose.

    A pivot is 0 only within rounding of a singular matrix, whose `inverse` is huge or not finite.
    So a modest condition number spares the factors.
    """
    rounding = max(float(jnp.finfo(a.dtype).eps), 1e-13)  # a TPU's float64 is a pair of float32
    condition = vector_norm(a, 2, (-2, -1)) * vector_norm(inverse, 2, (-2, -1))
    sound = (condition < 1 / (16 * rounding)).all()
    return lax.cond(sound, lambda a: jnp.zeros(a.shape[:-2], np.int32), _by_factoring, a)


def _by_factoring(a: Array) -> Array:
    return _first_zero(_factor(a.mT)[0])


def _first_zero(lu: Array) -> Array:
    size = lu.shape[-1]
    places = jnp.where(_pivots(lu) == 0, jnp.arange(size, dtype=jnp.int32), size)
    first = places.min(-1, initial=size)
    return jnp.where(first < size, first + 1, 0)


def checked_cholesky(a: Array, factor: Array) -> tuple[Array, Array]:
    """XLA answers a matrix that has no factor with NaN, so a slower way finds where it fails."""
    sound = (factor.diagonal(0, -2, -1) > 0).all()
    no_fault = jnp.zeros(a.shape[:-2], np.int32)
    return lax.cond(sound, lambda: (jnp.tril(factor), no_fault), lambda: _by_columns(a))


def _by_columns(a: Array) -> tuple[Array, Array]:
    """The factor as far as it exists, and the order of the first minor that is not positive."""
    columns = jnp.arange(a.shape[-1], dtype=np.int32)

    def step(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, info = state
        column = lax.dynamic_index_in_dim(a, k, -1)
        pivot = lax.dynamic_index_in_dim(column, k, -2)
        info = jnp.where((info == 0) & ~(pivot[..., 0, 0] > 0), k + 1, info)
        column = column / jnp.sqrt(pivot)
        done = jnp.where(columns == k, column, jnp.where(columns > k, a - column * column.mT, a))
        return jnp.where(info[..., None, None] == 0, done, a), info

    state = a, jnp.zeros(a.shape[:-2], np.int32)
    factor, info = lax.fori_loop(np.int32(0), np.int32(len(columns)), step, state)
    return jnp.tril(factor), info


def _factor(a: Array) -> tuple[Array, Array]:
    """LU with partial pivoting, packed as LAPACK does, and the row that each step swapped in."""
    a = a.astype(accumulator(a.dtype))
    size, swaps = a.shape[-1], jnp.zeros(a.shape[:-1], jnp.int32)
    if not _is_in_blocks(a):
        return _eliminate(a, swaps, 0, 0) if a.size else (a, swaps)
    places = jnp.arange(size, dtype=jnp.int32)

    def step(block: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, swaps = state
        first = block * _BLOCK
        start = jnp.minimum(first, size - _BLOCK)  # the last block overlaps the one before
        end = start + _BLOCK
        panel, swaps = _eliminate(_block_of(a, start, -1), swaps, start, first)
        a = _with_block(_swapped(a, swaps, first, end), panel, start, -1)
        corner, top = _block_of(panel, start, -2), _block_of(a, start, -2)
        top = _by_rows(corner, top, 0, lower=True, unit=True)
        rest = jnp.where(
            places[:, None] >= end, a - _product(panel, top), _with_block(a, top, start, -2)
        )
        return jnp.where(places >= end, rest, a), swaps

    return _repeat(step, 0, -(-size // _BLOCK), (a, swaps))


def _eliminate(panel: Array, swaps: Array, start: Index, first: Index) -> tuple[Array, Array]:
    """The steps of `_factor` from `first` on, in a `panel` of the columns from `start` on."""
    places = jnp.arange(panel.shape[-2], dtype=jnp.int32)
    rows, columns = places[:, None], start + places[: panel.shape[-1]]

    def step(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, swaps = state
        column = lax.dynamic_index_in_dim(a, k - start, -1)
        sizes = jnp.where(rows >= k, jnp.abs(column.real) + jnp.abs(column.imag), -1)
        best = lax.argmax(sizes, a.ndim - 2, jnp.int32)
        is_best = rows == best[..., None]
        top = jnp.where(is_best, a, 0).sum(-2, keepdims=True)
        a = jnp.where(rows == k, top, jnp.where(is_best, lax.dynamic_index_in_dim(a, k, -2), a))
        pivot = lax.dynamic_index_in_dim(top, k - start, -1)
        factors = lax.dynamic_index_in_dim(a, k - start, -1) / jnp.where(pivot == 0, 1, pivot)
        below = jnp.where(columns == k, factors, a - factors * top)
        a = jnp.where((rows > k) & (columns >= k), below, a)
        return a, jnp.where(places == k, best, swaps)

    return _repeat(step, first, start + panel.shape[-1], (panel, swaps))


def _substitute(t: Array, b: Array, *, lower: bool, unit: bool) -> Array:
    """The `x` in `t @ x = b`, for one triangle of `t`. With `unit`, its diagonal counts as ones."""
    if not _is_in_blocks(t):
        return _by_rows(t, b, 0, lower=lower, unit=unit)
    size = t.shape[-1]
    rows = jnp.arange(size, dtype=jnp.int32)[:, None]

    def step(block: Array, b: Array) -> Array:
        before = jnp.minimum(block * _BLOCK, size - _BLOCK)
        start = before if lower else size - _BLOCK - before
        panel = _block_of(t, start, -1)
        corner, part = _block_of(panel, start, -2), _block_of(b, start, -2)
        known = _by_rows(corner, part, block * _BLOCK - before, lower=lower, unit=unit)
        is_open = rows >= start + _BLOCK if lower else rows < start
        return jnp.where(is_open, b - _product(panel, known), _with_block(b, known, start, -2))

    return _repeat(step, 0, -(-size // _BLOCK), b)


def _by_rows(t: Array, b: Array, solved: Index, *, lower: bool, unit: bool) -> Array:
    """`_substitute`, a row at a time, after the first `solved` of them."""
    size = t.shape[-1]
    rows = jnp.arange(size, dtype=jnp.int32)[:, None]

    def step(turn: Array, b: Array) -> Array:
        k = turn if lower else size - 1 - turn
        column, row = lax.dynamic_index_in_dim(t, k, -1), lax.dynamic_index_in_dim(b, k, -2)
        row = row if unit else row / lax.dynamic_index_in_dim(column, k, -2)
        is_open = rows > k if lower else rows < k
        return jnp.where(rows == k, row, jnp.where(is_open, b - column * row, b))

    return _repeat(step, solved, size, b)


def _swapped(b: Array, swaps: Array, first: Index, end: Index, *, undo: bool = False) -> Array:
    """`b` after each row `k`, from `first` up to `end`, has changed places with row `swaps[k]`."""

    def step(turn: Array, sources: Array) -> Array:
        k = turn if undo else first + end - 1 - turn  # a row is traced back to where it came from
        other = lax.dynamic_index_in_dim(swaps, k, -1)
        return jnp.where(sources == k, other, jnp.where(sources == other, k, sources))

    rows = jnp.broadcast_to(jnp.arange(b.shape[-2], dtype=jnp.int32), b.shape[:-1])
    return jnp.take_along_axis(b, _repeat(step, first, end, rows)[..., None], -2, mode="clip")


def _repeat(step: Callable[[Array, Any], Any], first: Index, end: Index, state: Any) -> Any:
    return lax.fori_loop(jnp.int32(first), jnp.int32(end), step, state)


def _is_in_blocks(a: Array) -> bool:
    """A TPU is known to multiply matrices only in float32."""
    return a.size > 0 and a.shape[-1] > _BLOCK and a.dtype == np.float32


def _block_of(a: Array, start: Array, axis: int) -> Array:
    return lax.dynamic_slice_in_dim(a, start, _BLOCK, a.ndim + axis)


def _with_block(a: Array, block: Array, start: Array, axis: int) -> Array:
    return lax.dynamic_update_slice_in_dim(a, block, start, a.ndim + axis)


def _product(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def _signed_pivots(lu: Array, swaps: Array) -> Array:
    pivots = _pivots(lu)
    return jnp.where(swaps == jnp.arange(lu.shape[-1]), pivots, -pivots)


def _pivots(lu: Array) -> Array:
    return jnp.where(jnp.eye(lu.shape[-1], dtype=bool), lu, 0).sum(-1)
