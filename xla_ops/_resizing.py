"""Resizing the trailing axes, as many as `size` has entries."""

from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from xla_ops._promotion import widen

Scales = Sequence[float | None] | None


def resize_nearest(x: ArrayLike, size: Sequence[int], *, scales: Scales = None) -> Array:
    """`interpolate(mode="nearest")`: element `i` comes from `floor(i / scale)`.

    `scales` stands in for the ratios of the sizes, as torch's `scale_factor` does.

    >>> resize_nearest(jnp.array([1, 2]), [3]).tolist()
    [1, 1, 2]
    """
    x = jnp.asarray(x)
    for axis, old, new, scale in _axes(x, size, scales):
        sources = np.floor(np.arange(new, dtype=np.float32) * np.float32(_step(old, new, scale)))
        repeats = np.arange(new) * old // new
        if new in (old, 2 * old) or (new % old == 0 and np.array_equal(sources, repeats)):
            x = jnp.repeat(x, new // old, axis)
        else:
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
    for axis, old, new, scale in _axes(x, size, scales):
        steps = np.arange(new).astype(real)
        if new == old:
            sources = steps
        elif align_corners:
            sources = steps * real(real(old - 1) / max(new - 1, 1) if new > 1 else 0)
        else:
            sources = np.maximum((steps + real(0.5)) * real(_step(old, new, scale)) - real(0.5), 0)
        left = np.minimum(sources.astype(np.int32), old - 1)
        right = left if new == old else np.minimum(left + 1, old - 1)
        share = np.clip(sources - left.astype(real), 0, 1)
        a, b = (jnp.take(x, index, axis, mode="clip") for index in (left, right))
        shape = (new,) + (1,) * (x.ndim - 1 - axis)
        if fixed_point:
            x = _blend_bytes(a, b, np.where(left == right, 0, share).reshape(shape))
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


def _blend_bytes(a: Array, b: Array, share: np.ndarray) -> Array:
    # The CPU gives its weights as many fractional bits as fit into an int16.
    heaviest = max(share.max(), 1 - share.min())
    bits = next(bits for bits in range(22) if int(0.5 + heaviest * 2 ** (bits + 1)) >= 2**15)
    weight_a, weight_b = ((w * 2**bits + 0.5).astype(np.int32) for w in (1 - share, share))
    total = a.astype(np.int32) * weight_a + b.astype(np.int32) * weight_b + 2 ** (bits - 1)
    return jnp.minimum(total >> bits, 255).astype(np.uint8)
