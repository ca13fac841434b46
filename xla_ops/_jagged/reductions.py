"""Reductions over the rows of a jagged array: a few passes over the values, and no padding."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xla_ops._dtypes import max_identity, min_identity
from xla_ops._extremes import Selection
from xla_ops._jagged.rows import Rows, column, positions
from xla_ops._keys import from_signed_key, has_key, to_signed_key
from xla_ops._predicates import isinf, isnan
from xla_ops._promotion import accumulator, is_floating, widen, widen_for_total, widest_int

_TILE = 16


def extreme(x: Array, rows: Rows, largest: bool) -> Array:
    return (_float_extreme if is_floating(x.dtype) else _extreme)(x, rows, largest)


def _extreme(x: Array, rows: Rows, largest: bool) -> Array:
    identity, filled = _identity(x.dtype, largest), column(rows.lengths, x) > 0
    # A dense reduce is faster than a scatter. Each row can waste a tile, so short rows go without.
    if 0 < _TILE * len(rows.starts) <= len(x):
        tiles, rows = rows.tiled(x, _TILE)
        x = lax.reduce(tiles, identity, functools.partial(_pick, largest), [1])
    if has_key(x):
        keys = to_signed_key(x, nan_is_largest=largest)
        bound = from_signed_key(_bound(keys, rows, largest), x.dtype)
    elif is_floating(x.dtype):
        bound = jnp.where(_bound(isnan(x), rows, largest=True), jnp.nan, _bound(x, rows, largest))
    else:
        bound = _bound(x, rows, largest)
    return jnp.where(filled, bound, identity)


def _pick(largest: bool, x: Array, y: Array) -> Array:
    return jnp.where(((x > y) if largest else (x < y)) | isnan(x), x, y)


_float_extreme = jax.custom_jvp(_extreme, nondiff_argnums=(2,))


@_float_extreme.defjvp
def _float_extreme_jvp(
    largest: bool, primals: tuple[Array, Rows], tangents: tuple[Array, Rows]
) -> tuple[Array, Array]:
    x, rows = primals
    result = _float_extreme(x, rows, largest)
    # As in torch, ties share the gradient, and a row that holds NaN gets NaN throughout.
    peak, wide = rows.spread(result), accumulator(x.dtype)
    share = 1 / rows.spread(rows.count(x == peak)).astype(wide)
    shares = jnp.where(isnan(peak), jnp.nan, jnp.where(x == peak, share, 0))
    return result, rows.total(rows.keep(tangents[0]).astype(wide) * shares).astype(x.dtype)


def arg_extreme(x: Array, rows: Rows, largest: bool) -> Array:
    x, size = lax.stop_gradient(x), len(x)
    position = column(positions(size), x)
    # The lowest rank is the first NaN, or else the first extreme.
    rank = jnp.where(x == rows.spread(_bound(x, rows, largest)), position, size)
    lowest = rows.combine(lax.scatter_min, jnp.where(isnan(x), position - size, rank), size)
    index = jnp.where(lowest < 0, lowest + size, lowest) - column(rows.starts, x)
    return jnp.where(column(rows.lengths, x) > 0, index, 0).astype(widest_int())


def extreme_with_index(x: Array, rows: Rows, largest: bool) -> Selection:
    index, identity = arg_extreme(x, rows, largest), _identity(x.dtype, largest)
    if not x.size:
        return Selection(jnp.full(index.shape, identity), index)
    position = column(rows.starts, x) + index.astype(np.int32)
    chosen = jnp.take_along_axis(x, position, axis=0, mode="clip")
    return Selection(jnp.where(column(rows.lengths, x) > 0, chosen, identity), index)


def total(x: Array, rows: Rows, dtype: np.dtype | None) -> Array:
    x, dtype = widen_for_total(x, dtype)
    return _bound(x, rows, largest=True) if dtype == np.bool_ else rows.total(x).astype(dtype)


def mean(x: Array, rows: Rows) -> Array:
    (x,), dtype = widen(x, inexact=True)
    return (rows.total(x) / column(rows.lengths, x).astype(x.dtype)).astype(dtype)


def logsumexp(x: Array, rows: Rows) -> Array:
    (x,), dtype = widen(x, inexact=True)
    return _logsumexp(rows.keep(x), rows).astype(dtype)


@jax.custom_jvp
def _logsumexp(x: Array, rows: Rows) -> Array:
    peak = _bound(x, rows, largest=True)
    shift = jnp.where(isinf(peak), 0, peak)
    return jnp.log(rows.total(jnp.exp(x - rows.spread(shift)))) + shift


@_logsumexp.defjvp
def _logsumexp_jvp(
    primals: tuple[Array, Rows], tangents: tuple[Array, Rows]
) -> tuple[Array, Array]:
    x, rows = primals
    result = _logsumexp(x, rows)
    exponents = rows.keep(x - rows.spread(result))
    return result, rows.total(tangents[0] * jnp.exp(exponents))


def softmax(x: Array, rows: Rows) -> Array:
    (x,), dtype = widen(x, inexact=True)
    peak = _bound(lax.stop_gradient(x), rows, largest=True)
    powers = jnp.exp(rows.keep(x - rows.spread(peak)))
    return rows.keep(powers / rows.keep(rows.spread(rows.total(powers)), 1)).astype(dtype)


def _bound(x: Array, rows: Rows, largest: bool) -> Array:
    """The extreme of each row. With NaN it is undefined: the CPU plugin may drop NaN."""
    if x.dtype == np.bool_:
        return _bound(x.astype(np.uint8), rows, largest) != 0
    scatter = lax.scatter_max if largest else lax.scatter_min
    return rows.combine(scatter, x, _identity(x.dtype, largest))


def _identity(dtype: np.dtype, largest: bool) -> np.ndarray:
    return np.asarray(max_identity(dtype) if largest else min_identity(dtype))
