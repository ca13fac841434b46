"""Averaging bilinear samples over a grid of bins in each box."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from xla_ops._detection.boxes import (
    Shape,
    Tile,
    as_held,
    channels_last,
    corners_of,
    divided,
    images_of,
    multiplied,
    over_boxes,
    over_tiles,
)
from xla_ops._jit import jitted
from xla_ops._promotion import is_complex, is_floating

# From here on, the channels of a pixel are a row that is worth gathering.
_MANY_CHANNELS = 8
# Adaptive samples are over half a pixel apart, so four reach a pixel. Two more allow for rounding.
_NEARBY_SAMPLES = 6


@jitted
def roi_align(
    x: ArrayLike,
    boxes: ArrayLike,
    output_size: int | Sequence[int],
    *,
    spatial_scale: ArrayLike = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Array:
    """Each box of `x` as a grid of bins, in which bilinear samples are averaged.

    A sample that lies over a pixel outside its image counts as 0. A box that is not finite, or that
    names no image, gives zeros. Only `x` has a gradient, and there is no forward-mode derivative.

    Args:
        x: Images `(batch, channels, height, width)`.
        boxes: `(count, 5)`. Each row is the number of an image, then left, top, right and bottom.
        output_size: The number of bins down and across, or one number for both.
        spatial_scale: What the coordinates are multiplied by, to give pixels of `x`.
        sampling_ratio: The samples along each side of a bin. With 0 or less, it is the side's
            length in pixels, rounded up.
        aligned: Whether pixels have their centres at halves. If not, they have them at whole
            numbers, and a box is at least one pixel wide and high.

    Returns:
        An array `(count, channels, *output_size)`, in the dtype of `x` if that is a float.

    >>> x = jnp.arange(16.0).reshape(1, 1, 4, 4)
    >>> roi_align(x, jnp.array([[0.0, 0.0, 0.0, 4.0, 4.0]]), 2, aligned=True).tolist()
    [[[[2.5, 4.5], [10.5, 12.5]]]]
    """
    x, boxes = jnp.asarray(x), jnp.asarray(boxes)
    bins = tuple(np.broadcast_to(output_size, max(np.size(output_size), 2)).tolist())
    if x.ndim != 4 or boxes.shape[1:] != (5,):
        raise ValueError(
            "roi_align needs x (batch, channels, height, width) and boxes (count, 5), "
            f"got {x.shape} and {boxes.shape}"
        )
    if len(bins) != 2 or not all(isinstance(count, int) and count >= 0 for count in bins):
        raise ValueError(f"roi_align needs one or two sizes of 0 or more, got {output_size}")
    if is_complex(x.dtype) or is_complex(boxes.dtype):
        raise TypeError(f"roi_align takes real input, got {x.dtype} and {boxes.dtype}")
    x = x if is_floating(x.dtype) else x.astype(np.float32)
    boxes, scale = lax.stop_gradient((boxes, jnp.asarray(spatial_scale)))
    return _pooled(x, boxes, scale, Options(x.shape, bins, int(sampling_ratio), bool(aligned)))


class Options(NamedTuple):
    """What a program is made for. `shape` is that of the images, with their channels first."""

    shape: Shape
    bins: Shape
    sampling_ratio: int
    aligned: bool

    @property
    def gathers(self) -> bool:
        """Whether to fetch the few pixels under the samples, and not all those of the box."""
        return self.sampling_ratio > 0 and self.shape[1] >= _MANY_CHANNELS


class _Table(NamedTuple):
    """The weight of each pixel in each bin, along one axis."""

    weights: Array
    used: Array
    # A sample that gives a pixel the weight 0 makes NaN of an infinity there.
    has_zero: Array

    def transposed(self) -> "_Table":
        return _Table(*(part.T for part in self))

    def apply(self, x: Array) -> Array:
        """Replaces the first axis of `x`, and swaps it with the second."""
        weights, used, has_zero = (part[..., None, None] for part in self)
        terms = jnp.where(has_zero & jnp.isinf(x), jnp.nan, weights * x)
        return jnp.where(used, terms, 0).sum(1).swapaxes(0, 1)


class _Axis(NamedTuple):
    """The samples of all boxes along an axis of `length` pixels."""

    start: Array
    size: Array
    bin_size: Array
    samples: Array
    bins: int
    length: int
    sampling_ratio: int

    @classmethod
    def of(cls, start: Array, size: Array, bins: int, length: int, ratio: int) -> "_Axis":
        bin_size = divided(size, bins)
        samples = jnp.ceil(bin_size)
        # In case a chip's quotient is not rounded as the CPU's is.
        samples += jnp.where((samples - 1) * bins >= size, -1, samples * bins < size)
        samples = lax.optimization_barrier(jnp.full_like(size, ratio)) if ratio > 0 else samples
        return cls(start, size, bin_size, samples, bins, length, ratio)

    def at(self, box: Array) -> "_Axis":
        return _Axis(*jnp.stack(self[:4], 1)[box], *self[4:])  # type: ignore[call-arg]

    def places(self, sample: Array) -> Array:
        """Where samples lie. The first axis is that of the bins."""
        bins = lax.iota(np.int32, self.bins).reshape(-1, *[1] * (sample.ndim - 1))
        within = (sample + 0.5) * self.bin_size / self.samples
        # Or XLA could round a place one way for its pixel and another for its weight.
        return lax.optimization_barrier(self.start + multiplied(bins, self.bin_size) + within)

    def is_inside(self, places: Array) -> Array:
        return (places >= -1) & (places <= self.length)

    def pixel(self, places: Array) -> Array:
        return jnp.where(places > 0, jnp.minimum(places, self.length - 1), 0).astype(np.int32)

    def edges(self) -> tuple[Array, Array]:
        end = self.start + self.size
        return jnp.minimum(self.start, end), jnp.maximum(self.start, end)

    def span(self) -> tuple[Array, Array]:
        low, high = map(self.pixel, self.edges())
        return low, jnp.minimum(high + 2, self.length)

    def has_samples(self) -> Array:
        return jnp.isfinite(self.start + self.size) & (self.samples > 0)

    def meets_image(self) -> Array:
        low, high = self.edges()
        return self.has_samples() & (high >= -1) & (low <= self.length)

    def leaves_image(self) -> Array:
        """For each box and bin, whether a sample lies outside."""
        ends = jnp.stack([jnp.zeros_like(self.samples), self.samples - 1])
        return ~self.is_inside(self.places(ends[None])).all(1).T

    def taps(self, first: Array) -> tuple[Array, Array]:
        """The pixels and weights of one box's samples from `first` on, along a new last axis.

        A pixel past the last stands for none.
        """
        count = self.sampling_ratio if self.sampling_ratio > 0 else _NEARBY_SAMPLES
        sample = first[..., None] + lax.iota(np.int32, count)
        places = self.places(sample)
        used = self.is_inside(places) & (sample < self.samples)
        low = self.pixel(places)
        share = jnp.where((places > 0) & (low < self.length - 1), places - low, 0)
        pair = low, jnp.minimum(low + 1, self.length - 1)
        pixels = jnp.concatenate([jnp.where(used, pixel, self.length) for pixel in pair], -1)
        return pixels, jnp.concatenate([1 - share, share], -1)

    def table(self, pixels: Array) -> _Table:
        first = jnp.zeros((1, 1), self.start.dtype)
        if self.sampling_ratio <= 0:
            before = (pixels - 1 - self.places(first)) * self.samples / self.bin_size
            first = jnp.where(before > 0, jnp.minimum(jnp.floor(before), self.samples - 1), 0)
        reached, weights = self.taps(first)
        hits = reached == pixels[:, None]
        has_zero = (hits & (weights == 0)).any(-1)
        return _Table(jnp.where(hits, weights, 0).sum(-1), hits.any(-1), has_zero)


class _Boxes(NamedTuple):
    image: Array
    has_image: Array
    rows: _Axis
    columns: _Axis

    @classmethod
    def of(cls, boxes: Array, scale: Array, dtype: np.dtype, options: Options) -> "_Boxes":
        corners = as_held(corners_of(boxes, scale, dtype) - 0.5 * options.aligned, dtype)
        sizes = as_held(corners[2:] - corners[:2], dtype)
        sizes = sizes if options.aligned else jnp.where(sizes < 1, 1, sizes)
        rows, columns = (
            _Axis.of(corners[i], sizes[i], bins, options.shape[2 + i], options.sampling_ratio)
            for i, bins in enumerate(options.bins)
        )
        return cls(*images_of(boxes, options.shape[0]), rows, columns)

    def wanted(self) -> Array:
        return self.has_image & self.rows.meets_image() & self.columns.meets_image()

    def counts(self) -> Array:
        counts = jnp.where(self.wanted(), self.rows.samples * self.columns.samples, 1)
        return counts[:, None, None, None]

    def pixels(self, box: Array) -> tuple[tuple[Array, ...], Array, Array]:
        """An index of a box's pixels `(bins down, taps, bins across, taps)`, with their weights.

        The last result says which of them count.
        """
        first = jnp.zeros(1, self.rows.start.dtype)
        rows, down = (part[..., None, None] for part in self.rows.at(box).taps(first))
        columns, across = self.columns.at(box).taps(first)
        used = (rows < self.rows.length) & (columns < self.columns.length)
        return (self.image[box], rows, columns), (down * across)[..., None], used[..., None]

    def spoiled(self, images: Array) -> Array:
        """For a sample outside, the CPU adds 0 times the image's first pixel, which may be NaN."""
        own = self.image[:, None] == lax.iota(np.int32, len(images))
        is_bad = (own[..., None] & ~jnp.isfinite(images[:, 0, 0])).any(1)
        is_bad &= (self.has_image & self.rows.has_samples() & self.columns.has_samples())[:, None]
        leaves = self.rows.leaves_image()[:, :, None] | self.columns.leaves_image()[:, None]
        return leaves[..., None] & is_bad[:, None, None]


def _forward(x: Array, rois: Array, scale: Array, options: Options) -> Array:
    images, rois, dtype = channels_last(x, rois)
    sums = jnp.zeros((len(rois), *options.bins, x.shape[1]), images.dtype)
    if not (sums.size and x.size):
        return jnp.moveaxis(sums, -1, 1).astype(x.dtype)
    boxes = _Boxes.of(rois, scale, dtype, options)

    def by_gather(box: Array) -> Array:
        index, weights, used = boxes.pixels(box)
        return jnp.where(used, images.at[index].get(mode="clip") * weights, 0).sum((1, 3))

    def by_tiles(box: Array) -> Array:
        rows, columns = boxes.rows.at(box), boxes.columns.at(box)

        def add(tile: Tile, total: Array) -> Array:
            by_rows = rows.table(tile.rows).apply(tile.read(images))
            return total + columns.table(tile.columns).apply(by_rows)

        spans = rows.span(), columns.span()
        return over_tiles(images.shape, boxes.image[box], spans, add, jnp.zeros_like(sums[0]))

    def write(box: Array, result: Array) -> Array:
        total = by_gather(box) if options.gathers else by_tiles(box)
        return lax.dynamic_update_index_in_dim(result, total, box, 0)

    means = over_boxes(boxes.wanted(), write, sums) / boxes.counts()
    return jnp.moveaxis(jnp.where(boxes.spoiled(images), jnp.nan, means), -1, 1).astype(x.dtype)


def roi_align_backward(grad: Array, rois: Array, scale: Array, options: Options) -> Array:
    """The gradient of the images."""
    shares, rois, dtype = channels_last(grad, rois)
    batch, channels, *sizes = options.shape
    zeros = jnp.zeros((batch, *sizes, channels), shares.dtype)
    if not (zeros.size and grad.size):
        return jnp.zeros(options.shape, grad.dtype)
    boxes = _Boxes.of(rois, scale, dtype, options)
    shares /= boxes.counts()

    def by_scatter(box: Array, images: Array) -> Array:
        index, weights, _ = boxes.pixels(box)
        return images.at[index].add(shares[box][:, None, :, None] * weights, mode="drop")

    def by_tiles(box: Array, images: Array) -> Array:
        rows, columns, share = boxes.rows.at(box), boxes.columns.at(box), shares[box]

        def add(tile: Tile, images: Array) -> Array:
            by_rows = rows.table(tile.rows).transposed().apply(share)
            return tile.add(images, columns.table(tile.columns).transposed().apply(by_rows))

        spans = rows.span(), columns.span()
        return over_tiles(images.shape, boxes.image[box], spans, add, images)

    images = over_boxes(boxes.wanted(), by_scatter if options.gathers else by_tiles, zeros)
    return jnp.moveaxis(images, -1, 1).astype(grad.dtype)


def _save(x: Array, rois: Array, scale: Array, options: Options) -> tuple[Array, Any]:
    return _pooled(x, rois, scale, options), (rois, scale)


def _pull_back(options: Options, saved: Any, grad: Array) -> tuple[Array, None, None]:
    rois, scale = saved
    return roi_align_backward(grad, rois, scale, options), None, None


# JAX cannot reverse a loop whose length is data.
_pooled = jax.custom_vjp(_forward, nondiff_argnums=(3,))
_pooled.defvjp(_save, _pull_back)
