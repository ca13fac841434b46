"""Resizing the trailing axes, as many as `size` has entries."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from xla_ops._jit import jitted
from xla_ops._promotion import accumulator, is_exact, numpy_with, widen
from xla_ops._taps import Taps


class Step(NamedTuple):
    """A scale that is traced: its reciprocal, which is at most the old size over the new."""

    value: Array


Scale = float | Step | None
Scales = Sequence[Scale] | None
Mode = Literal["nearest", "nearest-exact", "linear", "cubic", "linear-aa", "cubic-aa", "area"]


@jitted
def resize_nearest(x: ArrayLike, size: Sequence[int], *, scales: Scales = None) -> Array:
    """`interpolate(mode="nearest")`: element `i` comes from `floor(i / scale)`.

    Args:
        x: The input.
        size: The result's size along each of the last axes.
        scales: For each axis, a ratio to use in place of the sizes', as torch's `scale_factor`.

    Returns:
        An array whose shape ends in `size`.

    >>> resize_nearest(jnp.array([1, 2]), [3]).tolist()
    [1, 1, 2]
    """
    return resize(jnp.asarray(x), size, "nearest", False, scales)


@jitted
def resize_linear(
    x: ArrayLike, size: Sequence[int], *, align_corners: bool = False, scales: Scales = None
) -> Array:
    """`interpolate(mode="bilinear")` for any number of axes. A NaN reaches only its neighbours.

    uint8 is rounded as the CPU's fixed-point arithmetic rounds it.

    Args:
        x: The input.
        size: The result's size along each of the last axes.
        align_corners: Whether the centres of the outer elements line up, not their outer sides.
        scales: For each axis, a ratio to use in place of the sizes', as torch's `scale_factor`.

    Returns:
        An array whose shape ends in `size`.

    >>> resize_linear(jnp.array([0.0, 4.0, 8.0, jnp.nan]), [2]).tolist()
    [2.0, nan]
    """
    return resize(jnp.asarray(x), size, "linear", align_corners, scales)


@jitted
def resize_cubic(
    x: ArrayLike, size: Sequence[int], *, align_corners: bool = False, scales: Scales = None
) -> Array:
    """`interpolate(mode="bicubic")` for any number of axes. Integers give float32.

    The kernel has torch's slope of -0.75, where `jax.image.resize` has -0.5, and the edge repeats.

    Args:
        x: The input.
        size: The result's size along each of the last axes.
        align_corners: Whether the centres of the outer elements line up, not their outer sides.
        scales: For each axis, a ratio to use in place of the sizes', as torch's `scale_factor`.

    Returns:
        An array whose shape ends in `size`.

    >>> resize_cubic(jnp.array([0.0, 8.0]), [4]).tolist()
    [-0.84375, 1.8125, 6.1875, 8.84375]
    """
    return resize(jnp.asarray(x), size, "cubic", align_corners, scales)


def resize(x: Array, size: Sequence[int], mode: Mode, align_corners: bool, scales: Scales) -> Array:
    lines = _lines(x.shape, size, mode, align_corners, scales)
    if mode in ("nearest", "nearest-exact"):
        for line in lines:
            x = _pick(x, line, mode)
        return x
    if mode == "linear" and x.dtype == np.uint8:
        for line in lines:
            x = _blend_bytes(x, _linear(line, np.float64))
        return x
    (x,), dtype = widen(x, inexact=True)
    for line in lines:
        x = _TAPS[mode](line, _real(x.dtype)).apply(x)
    return x.astype(dtype)


def resize_backward(
    grad: Array,
    shape: Sequence[int],
    mode: Mode,
    align_corners: bool,
    scales: Sequence[Scale],
) -> Array:
    """The gradient of resizing an array of `shape`. `scales` has an entry for each resized axis."""
    (grad,), dtype = widen(grad)
    for line in reversed(_lines(shape, grad.shape[-len(scales) :], mode, align_corners, scales)):
        if times := _repeats(line, mode):
            parts = list(grad.shape)
            parts[line.axis : (line.axis + 1) or None] = line.old, times
            grad = grad.reshape(parts).sum(line.axis)
        else:
            grad = _TAPS[mode](line, _real(grad.dtype)).apply_transposed(grad)
    return grad.astype(dtype)


class _Line(NamedTuple):
    """One axis, counted from the end, and how it is resized."""

    axis: int
    old: int
    new: int
    align_corners: bool
    scale: Scale

    def step(self, real: Any) -> Any:
        """How far apart in the input two neighbouring results lie."""
        if self.align_corners:
            return real(real(self.old - 1) / (self.new - 1) if self.new > 1 else 0)
        if isinstance(self.scale, Step):
            return self.scale.value.astype(real)
        return real(1 / self.scale if self.scale else self.old / self.new)

    def numbers(self, real: Any) -> Any:
        return numpy_with(real).arange(self.new, dtype=np.int32).astype(real)

    def sources(self, real: Any, lowest: float) -> Any:
        """Where in the input each result lies."""
        # A clamp follows each product, or XLA could fuse it into the subtraction for the weights
        # and not for the indices, and the two would disagree about the pixel.
        xp, half = numpy_with(real), real(0.5)
        if self.align_corners:
            return xp.minimum(self.numbers(real) * self.step(real), real(self.old))
        return xp.maximum((self.numbers(real) + half) * self.step(real), half + real(lowest)) - half

    def taps(self, indices: Any, weights: Any, used: Any = None) -> Taps:
        return Taps(self.axis, self.old, indices.clip(0, self.old - 1), weights, used)


def _lines(
    shape: Sequence[int], size: Sequence[int], mode: Mode, align_corners: bool, scales: Scales
) -> list[_Line]:
    """From the last axis back, as on the CPU. Modes that shrink are faster by rows first."""
    if not 0 < len(size) <= len(shape) or min(*size, *shape[-len(size) :]) < 1:
        raise ValueError(f"cannot resize shape {tuple(shape)} to end in {tuple(size)}")
    lines = [
        _Line(axis, shape[axis], size[axis], align_corners, scales[axis] if scales else None)
        for axis in range(-1, -len(size) - 1, -1)
    ]
    return lines[::-1] if mode in ("area", "linear-aa", "cubic-aa") else lines


def _real(dtype: DTypeLike) -> Any:
    return jnp.finfo(dtype).dtype.type


def _repeats(line: _Line, mode: Mode) -> int:
    """How often each element is repeated, or 0 if resizing does anything else."""
    if mode != "nearest" or line.new % line.old:
        return 0
    times = line.new // line.old
    if isinstance(line.scale, Step):
        return times if times <= 2 else 0
    # Unless float32 rounds the step down, or the product up to the next whole number.
    is_even = 1 <= float(line.step(np.float32)) * times < 1 + 2**-23 and line.new < 2**22
    return times if is_even or times <= 2 else 0


def _pick(x: Array, line: _Line, mode: Mode) -> Array:
    if times := _repeats(line, mode):
        return jnp.repeat(x, times, line.axis)
    taps = _TAPS[mode](line, np.float32)
    if is_exact(x.dtype):
        return jnp.take(x, taps.indices[:, 0], line.axis, mode="clip")
    return taps.apply(x.astype(accumulator(x.dtype))).astype(x.dtype)


def _nearest(line: _Line, real: Any, offset: float = 0) -> Taps:
    sources = (line.numbers(np.float32) + np.float32(offset)) * line.step(np.float32)
    return line.taps(sources.astype(np.int32)[:, None], jnp.ones((line.new, 1), real))


def _linear(line: _Line, real: Any) -> Taps:
    xp, same = numpy_with(real), line.new == line.old
    sources = line.numbers(real) if same else line.sources(real, 0)
    left = xp.minimum(sources.astype(np.int32), line.old - 1)
    share = xp.clip(sources - left.astype(real), 0, 1)
    return line.taps(xp.stack([left, left + (not same)], 1), xp.stack([1 - share, share], 1))


def _cubic(line: _Line, real: Any) -> Taps:
    xp, sources = numpy_with(real), line.sources(real, -1)
    left = xp.minimum(xp.floor(sources).astype(np.int32), line.old - 1)
    share = xp.clip(sources - left.astype(real), 0, 1)
    weights = xp.stack(cubic_weights(share), 1)
    return line.taps(left[:, None] + np.arange(-1, 3, dtype=np.int32), weights)


def cubic_weights(share: Any) -> list[Any]:
    """The weights of four elements in a row, for a place `share` beyond the second."""
    slope = -0.75
    return [
        _outer_cubic(share + 1, slope),
        _inner_cubic(share, slope),
        _inner_cubic(1 - share, slope),
        _outer_cubic(2 - share, slope),
    ]


def _inner_cubic(distance: Any, slope: float) -> Any:
    return ((slope + 2) * distance - (slope + 3)) * distance * distance + 1


def _outer_cubic(distance: Any, slope: float) -> Any:
    return (((distance - 5) * distance + 8) * distance - 4) * slope


def _antialiased(line: _Line, real: Any, radius: int, kernel: Callable[[Any], Any]) -> Taps:
    """When shrinking, the kernel widens to cover every element."""
    xp, step, half = numpy_with(real), line.step(real), real(0.5)
    longest = real(line.old / line.new) if isinstance(step, Array) else step
    widening = xp.maximum(step, real(1))
    reach = radius * widening
    centres = xp.maximum((line.numbers(real) + half) * step, 0)[:, None]
    first = xp.maximum((centres - reach + half).astype(np.int32), 0)
    end = xp.minimum((centres + reach + half).astype(np.int32), line.old)
    indices = first + np.arange(2 * math.ceil(radius * max(longest, 1)) + 1, dtype=np.int32)
    distances = abs(indices.astype(real) - centres + half) / widening
    weights = xp.where((indices < end) & (distances < radius), kernel(distances), 0)
    total = weights.sum(1, keepdims=True)
    return line.taps(indices, weights / xp.where(total == 0, 1, total), indices < end)


def _cubic_antialiased(line: _Line, real: Any) -> Taps:
    def kernel(distance: Any) -> Any:
        near, far = _inner_cubic(distance, -0.5), _outer_cubic(distance, -0.5)
        return numpy_with(real).where(distance < 1, near, far)

    return _antialiased(line, real, 2, kernel)


def _area(line: _Line, real: Any) -> Taps:
    indices, last = adaptive_windows(line.old, line.new)
    weights = 1 / (last - indices[:, :1] + 1).astype(real)
    return line.taps(indices, jnp.broadcast_to(weights, indices.shape), indices <= last)


def adaptive_windows(length: int, count: int) -> tuple[Array, Array]:
    """A row of coordinates for each of `count` windows, and a column of where each one ends."""
    dtype = np.dtype(np.int32 if length * count < 2**31 else np.int64)
    starts = numpy_with(dtype).arange(count, dtype=dtype)[:, None] * length
    first, last = ((ends // count).astype(np.int32) for ends in (starts, starts + length - 1))
    longest = (length - math.gcd(length, count) - 1) // count + 2
    return first + jnp.arange(longest, dtype=np.int32), jnp.asarray(last)


def _blend_bytes(x: Array, taps: Taps) -> Array:
    left, right = taps.indices.T
    a, b = (jnp.take(x, index, taps.axis, mode="clip").astype(np.int32) for index in (left, right))
    share = numpy_with(np.float64).where(left == right, 0, taps.weights[:, 1])
    share = share.reshape(-1, *[1] * (-taps.axis - 1))
    # The CPU gives its weights as many fractional bits as fit into an int16.
    bits = 15 - (abs(share - 0.5).max() >= 0.5 - 2**-16).astype(np.int32)
    weight_a, weight_b = ((w * (1 << bits) + 0.5).astype(np.int32) for w in (1 - share, share))
    total = a * weight_a + b * weight_b + (1 << bits - 1)
    return jnp.minimum(total >> bits, 255).astype(np.uint8)


_TAPS: dict[Mode, Callable[[_Line, Any], Taps]] = {
    "nearest": _nearest,
    "nearest-exact": partial(_nearest, offset=0.5),
    "linear": _linear,
    "cubic": _cubic,
    "linear-aa": partial(_antialiased, radius=1, kernel=lambda distance: 1 - distance),
    "cubic-aa": _cubic_antialiased,
    "area": _area,
}
