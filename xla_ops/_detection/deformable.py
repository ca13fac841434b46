"""A convolution whose taps are moved by offsets, and scaled by a mask.

A loop takes one tap of the kernel at a time, and gathers the channels of an offset group as a row.
"""

import itertools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xla_ops._promotion import widen

Pair = tuple[int, int]


class Geometry(NamedTuple):
    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int
    offset_groups: int


class _Corner(NamedTuple):
    """One of the four pixels around each sample. Arrays are `(batch, offset groups, places, …)`."""

    row: Array  # past the last row, for a pixel outside
    down: Array
    across: Array
    values: Array


class _Taps(NamedTuple):
    """What the loop takes for each tap, along the first axis."""

    weights: Array  # (groups, outputs of a group, inputs of a group)
    y: Array
    x: Array
    mask: Array


class _Layout:
    """The operands with their channels last, in the dtype to compute in."""

    def __init__(
        self, x: Array, weight: Array, offset: Array, mask: Array | None, geometry: Geometry
    ) -> None:
        # A TPU's quicker product rounds its operands to bfloat16.
        self._precision = "default" if x.dtype == jnp.bfloat16 else "highest"
        (x, weight, offset), _ = widen(x, weight, offset)
        self._groups, self._sizes = geometry.groups, x.shape[2:]
        batch, parts, kernel = len(x), geometry.offset_groups, weight.shape[2:]
        self._samples = batch, parts, offset.shape[2] * offset.shape[3]
        self.rows = x.reshape(batch * parts, x.shape[1] // parts, -1).mT
        self.rows = self.rows.reshape(-1, self.rows.shape[-1])
        offset = offset.reshape(batch, parts, *kernel, 2, *offset.shape[2:])

        def places(axis: int) -> Array:
            shape = (*kernel, *offset.shape[-2:])
            tap, output = (lax.broadcasted_iota(np.int32, shape, at) for at in (axis, axis + 2))
            start = output * geometry.stride[axis] - geometry.padding[axis]
            return start + tap * geometry.dilation[axis] + offset[:, :, :, :, axis]

        def by_tap(values: Array) -> Array:
            return jnp.moveaxis(values.reshape(batch, parts, -1, self._samples[2], 1), 2, 0)

        weights = weight.reshape(self._groups, len(weight) // self._groups, weight.shape[1], -1)
        down, across = by_tap(places(0)), by_tap(places(1))
        scales = jnp.ones_like(down) if mask is None else by_tap(mask.astype(x.dtype))
        self.taps = _Taps(jnp.moveaxis(weights, -1, 0), down, across, scales)

    def sample(self, tap: _Taps) -> tuple[Array, list[_Corner]]:
        (height, width), (batch, parts, _) = self._sizes, self._samples
        plane = lax.iota(np.int32, batch * parts).reshape(batch, parts, 1, 1)
        corners = []
        for (y, down), (x, across) in itertools.product(_around(tap.y), _around(tap.x)):
            inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
            y, x = (jnp.where(inside, place, 0).astype(np.int32) for place in (y, x))
            index = jnp.where(inside, (plane * height + y) * width + x, len(self.rows))[..., 0]
            values = jnp.where(inside, self.rows.at[index].get(mode="clip"), 0)
            corners.append(_Corner(index, down, across, values))
        outside = (tap.y <= -1) | (tap.y >= height) | (tap.x <= -1) | (tap.x >= width)
        return jnp.where(outside, 0, sum(c.down * c.across * c.values for c in corners)), corners

    def by_group(self, samples: Array) -> Array:
        """As `(batch, places, groups, channels of a group)`."""
        return samples.swapaxes(1, 2).reshape(len(samples), self._samples[2], self._groups, -1)

    def by_offset_group(self, columns: Array) -> Array:
        batch, parts, places = self._samples
        return columns.reshape(batch, places, parts, -1).swapaxes(1, 2)

    def product(self, equation: str, left: Array, right: Array) -> Array:
        return jnp.einsum(equation, left, right, precision=self._precision)


def deform_conv2d(
    x: Array, weight: Array, offset: Array, mask: Array | None, bias: Array, geometry: Geometry
) -> Array:
    """torchvision's `deform_conv2d`, in the dtype of `x`, for operands whose shapes fit."""
    batch, outputs, sizes = len(x), len(weight), offset.shape[2:]
    if not batch:
        return jnp.zeros((0, outputs, *sizes), x.dtype)
    layout = _Layout(x, weight, offset, mask, geometry)

    def add(total: Array, tap: _Taps) -> tuple[Array, None]:
        columns = layout.by_group(layout.sample(tap)[0] * tap.mask)
        return total + layout.product("npgi,goi->ngop", columns, tap.weights), None

    shape = batch, geometry.groups, outputs // geometry.groups, sizes[0] * sizes[1]
    total, _ = lax.scan(add, jnp.zeros(shape, layout.rows.dtype), layout.taps)
    return (total.reshape(batch, outputs, *sizes) + bias.reshape(-1, 1, 1)).astype(x.dtype)


def deform_conv2d_backward(
    grad: Array, x: Array, weight: Array, offset: Array, mask: Array | None, geometry: Geometry
) -> tuple[Array | None, ...]:
    """The gradients of `x`, `weight`, `offset`, `mask` and the bias, in the dtype to compute in."""
    layout = _Layout(x, weight, offset, mask, geometry)
    batch, outputs = grad.shape[:2]
    grad = grad.reshape(batch, geometry.groups, outputs // geometry.groups, -1)
    grad = grad.astype(layout.rows.dtype)

    def add(rows: Array, tap: _Taps) -> tuple[Array, tuple[Array, Array, Array]]:
        samples, corners = layout.sample(tap)
        of_weights = layout.product("ngop,npgi->goi", grad, layout.by_group(samples * tap.mask))
        of_columns = layout.by_offset_group(layout.product("ngop,goi->npgi", grad, tap.weights))
        of_samples = of_columns * tap.mask
        for corner in corners:
            shares = corner.down * corner.across
            terms = jnp.where(shares > 0, shares * of_samples, 0)
            rows = rows.at[corner.row].add(terms, mode="drop")
        a, b, c, d = corners  # a and b lie above c and d
        slopes = (
            a.across * (c.values - a.values) + b.across * (d.values - b.values),
            a.down * (b.values - a.values) + c.down * (d.values - c.values),
        )
        of_offset = jnp.stack([(slope * of_samples).sum(-1) for slope in slopes], 2)
        return rows, (of_weights, of_offset, (samples * of_columns).sum(-1))

    by_tap: tuple[Array, Array, Array]
    rows, by_tap = lax.scan(add, jnp.zeros_like(layout.rows), layout.taps)
    of_weights, of_offset, of_mask = by_tap
    return (
        rows.reshape(batch * geometry.offset_groups, -1, rows.shape[-1]).mT.reshape(x.shape),
        jnp.moveaxis(of_weights, 0, -1).reshape(weight.shape),
        jnp.moveaxis(of_offset, 0, 2).reshape(offset.shape),
        None if mask is None else jnp.moveaxis(of_mask, 0, 2).reshape(mask.shape),
        grad.sum((0, 3)).ravel(),
    )


def _around(place: Array) -> list[tuple[Array, Array]]:
    """The pixel on each side of `place`, with its weight."""
    low = jnp.floor(place)
    return [(low, 1 - (place - low)), (low + 1, place - low)]
