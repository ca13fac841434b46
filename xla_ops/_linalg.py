"""LU and Cholesky factors, a column at a time, and what they say about a matrix."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xla_ops._norms import vector_norm
from xla_ops._promotion import accumulator


def slogdet(a: Array, /) -> tuple[Array, Array, Array, Array]:
    """Also the factors and swaps for torch's derivative: of the transpose, if `a` is real."""
    lu, swaps = _factor(a if jnp.iscomplexobj(a) else a.mT)
    pivots = _pivots(lu)
    signs = jnp.sign(jnp.where(swaps == jnp.arange(a.shape[-1]), pivots, -pivots))
    sign, logarithm = signs.prod(-1), jnp.log(jnp.abs(pivots)).sum(-1)
    return sign.astype(a.dtype), logarithm.astype(a.real.dtype), lu.astype(a.dtype), swaps + 1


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
    size = a.shape[-1]
    places = jnp.where(_pivots(_factor(a.mT)[0]) == 0, jnp.arange(size, dtype=jnp.int32), size)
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
    size = a.shape[-1]
    columns = jnp.arange(size, dtype=jnp.int32)
    rows = columns[:, None]

    def step(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, swaps = state
        column = lax.dynamic_index_in_dim(a, k, -1)
        sizes = jnp.where(rows >= k, jnp.abs(column.real) + jnp.abs(column.imag), -1)
        best = lax.argmax(sizes, a.ndim - 2, jnp.int32)
        is_best = rows == best[..., None]
        top = jnp.where(is_best, a, 0).sum(-2, keepdims=True)
        a = jnp.where(rows == k, top, jnp.where(is_best, lax.dynamic_index_in_dim(a, k, -2), a))
        pivot = lax.dynamic_index_in_dim(top, k, -1)
        factors = lax.dynamic_index_in_dim(a, k, -1) / jnp.where(pivot == 0, 1, pivot)
        below = jnp.where(columns == k, factors, a - factors * top)
        a = jnp.where((rows > k) & (columns >= k), below, a)
        return a, jnp.where(columns == k, best, swaps)

    state = a, jnp.zeros(a.shape[:-1], jnp.int32)
    return lax.fori_loop(jnp.int32(0), jnp.int32(size), step, state) if a.size else state


def _pivots(lu: Array) -> Array:
    return jnp.where(jnp.eye(lu.shape[-1], dtype=bool), lu, 0).sum(-1)
