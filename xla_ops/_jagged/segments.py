"""`torch.segment_reduce` and its gradient. Segments lie along the last axis of `offsets`."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from xla_ops._jagged.reductions import extreme
from xla_ops._jagged.rows import Rows, column
from xla_ops._predicates import isnan
from xla_ops._promotion import accumulator


def offsets_of(lengths: Array) -> Array:
    return jnp.cumulative_sum(lengths, axis=-1, include_initial=True)


def segment_reduce(data: Array, offsets: Array, reduce: str, initial: Array | None) -> Array:
    """The "max", "min", "sum", "mean" or "prod" of each segment, starting from `initial`."""
    start = _start(initial, data)

    def one_batch(data: Array, offsets: Array) -> Array:
        x, rows = data.astype(accumulator(data.dtype)), Rows.of(offsets, None, len(data))
        if reduce in ("max", "min"):
            result = extreme(x, rows, reduce == "max")
            if start is None:
                return result
            beaten = result < start if reduce == "max" else result > start
            return jnp.where(beaten | isnan(start), start, result)
        if reduce == "prod":
            return _product(x, rows, start)
        total = rows.total(x) if start is None else rows.total(x) + start
        # An empty segment's mean is `initial`, or NaN without one.
        count = rows.lengths if start is None else jnp.maximum(rows.lengths, 1)
        return total if reduce == "sum" else total / column(count, x).astype(x.dtype)

    return _over_batches(one_batch, offsets)(data, offsets).astype(data.dtype)


def segment_reduce_backward(
    grad: Array, output: Array, data: Array, offsets: Array, reduce: str, initial: Array | None
) -> Array:
    """The gradient of `segment_reduce` by the CPU's rules, which are not those of `amax`."""
    start = _start(initial, data)

    def one_batch(grad: Array, output: Array, x: Array, offsets: Array) -> Array:
        rows = Rows.of(offsets, None, len(x))
        grad, output = rows.spread(grad), rows.spread(output)
        if reduce == "mean":
            grad /= column(rows.spread(rows.lengths), x).astype(x.dtype)
        elif reduce == "prod":
            indivisible = isnan(x) | (x == 0)
            others = _product_of_others(x, rows, start)
            grad = jnp.where(indivisible, grad * others, grad * output / x)
        elif reduce != "sum":
            ties = isnan(x) | (x == output)
            # The CPU shares out a positive gradient, but gives each tie the whole of any other.
            shared = jnp.where(grad > 0, grad / rows.spread(rows.count(ties)).astype(x.dtype), grad)
            grad = jnp.where(ties, shared, 0)
        return rows.keep(grad)

    wide = (array.astype(accumulator(data.dtype)) for array in (grad, output, data))
    return _over_batches(one_batch, offsets)(*wide, offsets).astype(data.dtype)


def _start(initial: Array | None, data: Array) -> Array | None:
    return None if initial is None else initial.astype(data.dtype).astype(accumulator(data.dtype))


def _product(x: Array, rows: Rows, start: Array | None) -> Array:
    return rows.combine(lax.scatter_mul, x, 1 if start is None else start)


def _product_of_others(x: Array, rows: Rows, start: Array | None) -> Array:
    """For each zero or NaN, the product of the rest of its segment."""
    nan, zero = isnan(x), x == 0
    other_nan, other_zero = (rows.spread(rows.count(mask)) > mask for mask in (nan, zero))
    ordinary = rows.spread(_product(jnp.where(nan | zero, 1, x), rows, start))
    has_infinity = rows.spread(rows.count(jnp.isinf(x))) > 0
    with_zero = jnp.where(has_infinity, jnp.nan, 0 if start is None else 0 * start)
    return jnp.where(other_nan, jnp.nan, jnp.where(other_zero, with_zero, ordinary))


def _over_batches(fn: Callable[..., Array], offsets: Array) -> Callable[..., Array]:
    return functools.reduce(lambda inner, _: jax.vmap(inner), offsets.shape[:-1], fn)
