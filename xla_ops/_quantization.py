"""Fake quantization: rounding floats to the levels of a quantized type, and choosing the levels.

The levels are the whole numbers from `low` to `high`. Level `q` stands for `(q - zero) * scale`.
With an `axis`, each slice along it has its own `scale` and `zero`.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xla_ops._extremes import amax, amin
from xla_ops._promotion import accumulator, is_exact

_LEAST_SCALE = float(np.float32(6.1e-5))  # about the least normal float16
_SCALE_OF_NOTHING = 0.1


def fake_quantize(
    x: Array, scale: Array, zero: Array, low: Array, high: Array, axis: int | None, on: Array | int
) -> tuple[Array, Array]:
    """The rounded values, and whether each lay within the levels. Unless `on`, `x` passes."""
    is_fractional = axis is not None and not is_exact(zero.dtype)
    wide = x.astype(accumulator(x.dtype))
    scale, zero = _for_each(x, axis, scale), _for_each(x, axis, zero)
    zero = zero if is_fractional else _toward_zero(zero)
    steps = wide * (1 / scale).astype(wide.dtype)
    if is_fractional:
        levels = jnp.round(zero + steps.astype(np.float32))
    else:
        levels = zero + jnp.round(steps)
    levels, inside = _clipped(levels if axis is None else _as_cast(levels), low, high)
    working = np.float32 if axis is None else wide.dtype
    values = (levels.astype(working) - zero) * scale
    is_on = jnp.reshape(on, ()) != 0
    return jnp.where(is_on, values.astype(x.dtype), x), inside | ~is_on


def learnable(
    x: Array, scale: Array, zero: Array, low: Array, high: Array, axis: int | None
) -> Array:
    """`fake_quantize` for a `zero` that is a float, so that it can be trained."""
    whole, _ = _clipped(jnp.round(zero.astype(np.float32)), low, high)
    return fake_quantize(x, scale, whole.astype(np.int32), low, high, axis, 1)[0]


def learnable_backward(
    grad: Array,
    x: Array,
    scale: Array,
    zero: Array,
    low: Array,
    high: Array,
    axis: int | None,
    factor: Array,
) -> tuple[Array, Array, Array]:
    """The gradients of `x`, `scale` and `zero`. The last two are multiplied by `factor`."""
    g, wide = grad.astype(np.float32), x.astype(np.float32)
    step, origin = _for_each(x, axis, scale), _for_each(x, axis, zero)
    # For a whole tensor the CPU rounds `zero` here in another way than in the forward pass.
    origin = _toward_zero(origin + 0.5) if axis is None else jnp.round(origin)
    origin, inverse = _clipped(origin, low, high)[0], 1 / step
    levels, inside = _clipped(_as_cast(jnp.round(origin + wide * inverse)), low, high)
    by_scale = g * jnp.where(inside, ((levels - origin) * step - wide) * inverse, levels - origin)
    by_zero = jnp.where(inside, 0, -g * step)
    others = tuple(other for other in range(x.ndim) if other != axis)
    return (
        jnp.where(inside, g, g * 0).astype(x.dtype),
        (by_scale * factor).sum(others).reshape(-1).astype(scale.dtype),
        (by_zero * factor).sum(others).reshape(-1).astype(zero.dtype),
    )


def observe_and_quantize(
    x: Array,
    observing: Array,
    quantizing: Array,
    least: Array,
    most: Array,
    scale: Array,
    zero: Array,
    weight: Array,
    low: Array,
    high: Array,
    by_row: bool,
    symmetric: bool,
) -> tuple[Array, ...]:
    """`fake_quantize` for the moving range of `x`; then the new range, `scale` and `zero`."""
    if not least.size:  # an observer of rows learns their number from its first input
        least, most = (jnp.full(len(x), bound, np.float32) for bound in (jnp.inf, -jnp.inf))
        scale, zero = (jnp.broadcast_to(part.ravel()[0], len(x)) for part in (scale, zero))
    axes = tuple(range(by_row, x.ndim))

    def moved(average: Array, current: Array) -> Array:
        current = current.astype(np.float32).reshape(average.shape)
        new = jnp.where(abs(average) == jnp.inf, current, average + weight * (current - average))
        return jnp.where(observing.reshape(()) != 0, new, average)

    least, most = moved(least, amin(x, axes)), moved(most, amax(x, axes))
    scale, zero = (
        jnp.where(quantizing.reshape(()) != 0, new.reshape(old.shape).astype(old.dtype), old)
        for new, old in zip(
            _levels_for(least, most, low, high, symmetric), (scale, zero), strict=True
        )
    )
    values = fake_quantize(x, scale, zero, low, high, 0 if by_row else None, quantizing)
    return *values, least, most, scale, zero


def _levels_for(
    least: Array, most: Array, low: Array, high: Array, symmetric: bool
) -> tuple[Array, Array]:
    """The scale and zero point that cover a range, and 0.

    A range such as [-1, 1] puts the zero point between two levels, where the last bit decides. So
    these few numbers take float64 wherever the CPU's do.
    """
    low, high = _wide(low), _wide(high)
    count = high - low
    is_centred = symmetric & (least < 0) & (most > 0)
    half = jnp.floor(count / 2).astype(np.float32)
    step = jnp.maximum(-least / (half + 1), most / half)
    least = jnp.where(is_centred, -step * (half + 1), jnp.where(least > 0, 0, least))
    most = jnp.where(is_centred, step * half, jnp.where(most < 0, 0, most))
    scale = ((_wide(most) - _wide(least)) / count).astype(np.float32)
    scale = jnp.where(scale == 0, _SCALE_OF_NOTHING, scale)
    is_small, stretch = scale < _LEAST_SCALE, _LEAST_SCALE / scale
    least, most = (jnp.where(is_small, bound * stretch, bound) for bound in (least, most))
    scale = jnp.where(is_small, _LEAST_SCALE, scale)
    below, above = (_wide(bound) / _wide(scale) for bound in (least, most))
    # It is measured from the end whose terms are smaller.
    zero = jnp.where(abs(low) + abs(below) < abs(high) + abs(above), low - below, high - above)
    zero = jnp.where(is_centred, (low + high) / 2, zero)
    nearest = jnp.floor(zero + 0.5)
    is_odd_tie = (nearest - zero == 0.5) & (jnp.floor(nearest / 2) != nearest / 2)
    nearest, _ = _clipped(jnp.where(is_odd_tie, nearest - 1, nearest), low, high)
    return scale, jnp.where(zero == zero, nearest, np.iinfo(np.int32).min).astype(np.int32)


def _wide(x: Array) -> Array:
    """The barrier keeps the rounding to float32 that made `x`."""
    return lax.optimization_barrier(x.astype(np.float32)).astype(np.float64)


def _for_each(x: Array, axis: int | None, parameter: Array) -> Array:
    parameter = parameter.astype(np.float32)
    if axis is None:
        return parameter.ravel()[0]
    return parameter.reshape([-1 if other == axis else 1 for other in range(x.ndim)])


def _clipped(levels: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """Also whether each was in range. NaN takes the lowest level."""
    low, high = low.astype(levels.dtype), high.astype(levels.dtype)
    inside = (levels >= low) & (levels <= high)
    return jnp.where(inside, levels, jnp.where(levels > high, high, low)), inside


def _as_cast(levels: Array) -> Array:
    """The CPU casts these to int64, which on x86 makes the lowest level of what overflows."""
    return jnp.where(levels < 2.0**63, levels, -jnp.inf)


def _toward_zero(x: Array) -> Array:
    return jnp.where(x < 0, jnp.ceil(x), jnp.floor(x))
