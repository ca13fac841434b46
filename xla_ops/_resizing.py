"""Resizing the trailing axes, as many as `size` has entries."""

from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from xla_ops._promotion import numpy_with, widen

Scales = Sequence[float | None] | None


def resize_nearest(x: ArrayLike, size: Sequence[int], *, scales: Scales = None) -> Array:
    """`interpolate(mode="nearest")`: element `i` comes from `floor(i / scale)`.

    `scales` stands in for the ratios of the sizes, as torch's `scale_factor` does.

    >>> resize_nearest(jnp.array([1, 2]), [3]).tolist()
    [1, 1, 2]
    """
    x = jnp.asarray(x)
    for axis, old, new, scale in _axes(x, size, scales):
        step, times = np.float32(_step(old, new, scale)), new // old
        # Unless float32 rounds the step down, or the product up to the next whole number.
        repeats = new % old == 0 and 1 <= float(step) * times < 1 + 2**-23 and new < 2**22
        if repeats or new in (old, 2 * old):
            x = jnp.repeat(x, times, axis)
        else:
            sources = jnp.arange(new, dtype=np.int32).astype(np.float32) * step
            x = jnp.take(x, sources.astype(np.int32), axis, mode="clip")
    return x


def resize_linear(
    x: ArrayLike, size: Sequence[int], *, align_corners: bool = False, scales: Scales = None
) -> Array:
    """`interpolate(mode="bilinear")` for any number of axes. A NaN reaches only its neighbours.

    uint8 is rounded as the CPU's fixed-point arithmetic rounds it.

    >>> resize_linear(jnp.array([0.0, 4.0, 8.0, jnp.nan]), [2]).tolist()
    [2.0, nan]
    """
    x = jnp.asarray(x)
    fixed_point = x.dtype == np.uint8
    (x,), dtype = ([x], x.dtype) if fixed_point else widen(x, inexact=True)
    real = np.float64 if fixed_point else jnp.finfo(x.dtype).dtype.type
    xp = numpy_with(real)
    for axis, old, new, scale in _axes(x, size, scales):
        sources = xp.arange(new, dtype=np.int32).astype(real)
        # A clamp follows each product, or XLA could fuse it into the subtraction for the weights
        # and not for the indices, and the two would disagree about the pixel.
        if new != old and align_corners:
            step = real(real(old - 1) / (new - 1) if new > 1 else 0)
            sources = xp.minimum(sources * step, real(old))
        elif new != old:
            half = real(0.5)
            sources = xp.maximum((sources + half) * real(_step(old, new, scale)), half) - half
        left = xp.minimum(sources.astype(np.int32), old - 1)
        right = left if new == old else xp.minimum(left + 1, old - 1)
        share = xp.clip(sources - left.astype(real), 0, 1)
        a, b = (jnp.take(x, index, axis, mode="clip") for index in (left, right))
        shape = (new,) + (1,) * (x.ndim - 1 - axis)
        if fixed_point:
            x = _blend_bytes(a, b, xp.where(left == right, 0, share).reshape(shape))
        else:
            x = a * (1 - share).reshape(shape) + b * share.reshape(shape)
    return x.astype(dtype)


def _axes(
    x: Array, size: Sequence[int], scales: Scales
) -> Iterator[tuple[int, int, int, float | None]]:
    """The axis, its old and new length and its scale, from the last axis back as on the CPU."""
    if not 0 < len(size) <= x.ndim or min(*size, *x.shape[-len(size) :]) < 1:
        raise ValueError(f"cannot resize shape {x.shape} to end in {tuple(size)}")
    for back in range(1, len(size) + 1):
        yield x.ndim - back, x.shape[-back], size[-back], scales[-back] if scales else None


def _step(old: int, new: int, scale: float | None) -> float:
    return 1 / scale if scale else old / new


def _blend_bytes(a: Array, b: Array, share: Array | np.ndarray) -> Array:
    # The CPU gives its weights as many fractional bits as fit into an int16.
    bits = 15 - (abs(share - 0.5).max() >= 0.5 - 2**-16).astype(np.int32)
    weight_a, weight_b = ((w * (1 << bits) + 0.5).astype(np.int32) for w in (1 - share, share))
    total = a.astype(np.int32) * weight_a + b.astype(np.int32) * weight_b + (1 << bits - 1)
    return jnp.minimum(total >> bits, 255).astype(np.uint8)
