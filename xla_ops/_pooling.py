"""Pooling over the trailing axes, as many as `kernel_size` or `output_size` has entries."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer
from jax.typing import ArrayLike

from xla_ops._derivatives import taken_from
from xla_ops._division import trunc_divide
from xla_ops._dtypes import max_identity
from xla_ops._extremes import Selection
from xla_ops._jit import jitted, naming_static_arguments
from xla_ops._predicates import isnan
from xla_ops._promotion import is_exact, widen, widest_int
from xla_ops._resizing import adaptive_windows

Sizes = int | Sequence[int]
_NO_INDEX = np.int32(2**31 - 1)
# Up to this many taps along each axis, a window's gradient is shifted selects, not a scatter.
_MOST_TAPS = 16


@jitted
def max_pool(
    x: ArrayLike,
    kernel_size: Sequence[int],
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    *,
    ceil_mode: bool = False,
) -> Selection:
    """Each window's maximum, and its index in the flattened pooled axes.

    As on the CPU, the index is that of the last NaN, or else of the first maximum.

    Args:
        x: The input.
        kernel_size: The window's size along each of the last axes, which are pooled.
        stride: The step between windows; `kernel_size` by default.
        padding: How far the windows reach beyond each edge.
        dilation: The step between the elements of a window.
        ceil_mode: Whether a last window may hang over the end.

    Returns:
        The named tuple `(values, indices)`, with an entry for each window.

    >>> [part.tolist() for part in max_pool(jnp.array([-jnp.inf, -jnp.inf, 1, jnp.nan]), [2])]
    [[-inf, nan], [0, 3]]
    """
    x = jnp.asarray(x)
    windows = Windows.over(x, kernel_size, stride, padding, dilation, ceil_mode)
    frozen = lax.stop_gradient(x)
    places = _places(x, windows.sizes)
    # The TPU compiler aborts on a `reduce_window` over pairs that hold a 64-bit value, and the
    # partitioner gathers the input of one that is dilated.
    by_slices = x.dtype.itemsize == 8 or max(windows.dilation) > 1
    reduce = windows.fold if by_slices else windows.reduce
    # The values have a reduction of their own, so that unused indices cost nothing.
    (values,) = reduce((frozen,), (max_identity(x.dtype),), _larger)
    _, indices = reduce((frozen, places), (max_identity(x.dtype), _NO_INDEX), _better)
    return _selection(x, len(windows.sizes), values, indices)


@jitted
def adaptive_max_pool(x: ArrayLike, output_size: Sequence[int]) -> Selection:
    """`max_pool` with windows chosen to give `output_size`.

    Args:
        x: The input.
        output_size: The result's size along each of the last axes, which are pooled.

    Returns:
        The named tuple `(values, indices)`, with an entry for each window.

    >>> adaptive_max_pool(jnp.array([1.0, jnp.nan, 3.0]), [2]).indices.tolist()
    [1, 1]
    """
    x = jnp.asarray(x)
    rank = len(output_size)
    sizes = _pooled_sizes(x, rank)
    if kernel := _even_kernel(sizes, output_size):
        return max_pool(x, kernel)
    values, indices = lax.stop_gradient(x), _places(x, sizes)
    for axis, (size, count) in enumerate(zip(sizes, output_size, strict=True), x.ndim - rank):
        taps = _adaptive_taps(size, count)
        values, indices = lax.reduce(
            tuple(jnp.take(part, taps, axis, mode="clip") for part in (values, indices)),
            (max_identity(x.dtype), _NO_INDEX),
            _better,
            [axis + 1],
        )
    return _selection(x, rank, values, indices)


@naming_static_arguments
def avg_pool(
    x: ArrayLike,
    kernel_size: Sequence[int],
    stride: Sizes | None = None,
    padding: Sizes = 0,
    *,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: ArrayLike | None = None,
) -> Array:
    """Each window's sum over its size, or over `divisor_override`. Integers are truncated.

    Args:
        x: The input.
        kernel_size: The window's size along each of the last axes, which are pooled.
        stride: The step between windows; `kernel_size` by default.
        padding: How far the windows reach beyond each edge.
        ceil_mode: Whether a last window may hang over the end.
        count_include_pad: Whether the padding counts towards a window's size.
        divisor_override: A number to divide by, in place of that size.

    Returns:
        An array with an entry for each window.

    >>> avg_pool(jnp.array([6e4, 6e4], jnp.float16), [2], divisor_override=4).tolist()
    [30000.0]
    """
    if not isinstance(divisor_override, Tracer) and divisor_override == 0:
        raise ValueError("avg_pool needs a divisor_override that is not 0")
    return _avg_pool(
        x, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )


@jitted
def _avg_pool(
    x: ArrayLike,
    kernel_size: Sequence[int],
    stride: Sizes | None,
    padding: Sizes,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: ArrayLike | None,
) -> Array:
    (x,), dtype = widen(x)
    windows = Windows.over(x, kernel_size, stride, padding, 1, ceil_mode)
    totals = windows.reduce(x, np.zeros((), x.dtype), lax.add)
    counts = windows.counts(count_include_pad) if divisor_override is None else divisor_override
    divisor = jnp.asarray(counts, x.dtype)
    return (trunc_divide(totals, divisor) if is_exact(dtype) else totals / divisor).astype(dtype)


@dataclasses.dataclass(frozen=True)
class Windows:
    """Where the windows lie. Every field has one entry for each pooled axis."""

    sizes: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    outputs: tuple[int, ...]

    @classmethod
    def over(
        cls,
        x: Array,
        kernel: Sequence[int],
        stride: Sizes | None,
        padding: Sizes,
        dilation: Sizes,
        ceil_mode: bool,
    ) -> "Windows":
        if not isinstance(kernel, Sequence):
            raise TypeError(f"kernel_size needs one entry for each pooled axis, got {kernel!r}")
        sizes = _pooled_sizes(x, len(kernel))
        given = (kernel, kernel if stride is None else stride, padding, dilation)
        fields = [tuple(np.broadcast_to(field, len(sizes)).tolist()) for field in given]
        outputs = []
        for size, taps, step, pad, gap in zip(sizes, *fields, strict=True):
            if min(taps, step, gap) < 1 or not 0 <= pad <= (gap * (taps - 1) + 1) // 2:
                raise ValueError(
                    "pooling needs a positive kernel_size, stride and dilation, and padding of at "
                    f"most half a window; got {taps}, {step}, {gap} and {pad}"
                )
            slack = size + 2 * pad - gap * (taps - 1) - 1
            count = (slack + (step - 1) * ceil_mode) // step + 1
            # No window may start in the padding on the right.
            outputs.append(count - (ceil_mode and (count - 1) * step >= size + pad))
        if min(outputs) < 1:
            raise ValueError(f"a window of {fields[0]} does not fit into {sizes}")
        return cls(sizes, fields[0], fields[1], fields[2], fields[3], tuple(outputs))

    def reduce(self, operand: Any, identity: Any, combine: Callable[[Any, Any], Any]) -> Any:
        lead = (operand[0] if isinstance(operand, tuple) else operand).ndim - len(self.sizes)
        ones = (1,) * lead
        edges = [(0, 0)] * lead
        for size, taps, step, pad, gap, count in zip(*dataclasses.astuple(self), strict=True):
            edges.append((pad, max((count - 1) * step + gap * (taps - 1) + 1 - size - pad, 0)))
        return lax.reduce_window(
            operand,
            identity,
            combine,
            ones + self.kernel,
            ones + self.stride,
            edges,
            window_dilation=ones + self.dilation,
        )

    def fold(self, arrays: Any, identities: Any, combine: Callable[[Any, Any], Any]) -> Any:
        """`reduce` for a tuple of arrays, by strided slices along one axis after another."""
        geometry = zip(*dataclasses.astuple(self), strict=True)
        for axis, (size, taps, step, pad, gap, count) in enumerate(geometry, -len(self.sizes)):
            span, reach = (count - 1) * step + 1, gap * (taps - 1)
            edges = [(0, 0, 0)] * arrays[0].ndim
            edges[axis] = (pad, span + reach - size - pad, 0)
            padded = [lax.pad(x, fill, edges) for x, fill in zip(arrays, identities, strict=True)]
            shifted = [
                [lax.slice_in_dim(x, start, start + span, step, axis % x.ndim) for x in padded]
                for start in range(0, reach + 1, gap)
            ]
            arrays = functools.reduce(combine, shifted)
        return arrays

    def counts(self, include_padding: bool) -> Array | int:
        """How many elements each window covers."""
        counts: Any = 1
        geometry = zip(*dataclasses.astuple(self), strict=True)
        for axis, (size, taps, step, pad, _, count) in enumerate(geometry, -len(self.sizes)):
            margin = pad * include_padding
            if pad == margin and (count - 1) * step - pad + taps <= size + margin:
                counts *= taps
                continue
            starts = _coordinates(count, axis) * step - pad
            counts *= jnp.minimum(starts + taps, size + margin) - jnp.maximum(starts, -margin)
        return counts

    def spread(self, grad: Array, indices: Array) -> Array:
        """The gradient of `max_pool`, from the `indices` that it gave for these windows.

        It goes one axis at a time, since windows that differ along only one axis and choose the
        same coordinate there have chosen the same element.
        """
        if max(self.kernel) > _MOST_TAPS:
            tiles = self.kernel == self.stride and not any(self.padding) and max(self.dilation) == 1
            return (self._spread_over_tiles if tiles else _scatter_add)(grad, indices, self.sizes)
        (grad,), dtype = widen(grad)
        indices = indices.astype(np.int32)
        for axis in range(-1, -len(self.sizes) - 1, -1):
            grad, indices = self._spread_along(grad, indices, axis)
        return grad.astype(dtype)

    def _spread_over_tiles(self, grad: Array, indices: Array, sizes: tuple[int, ...]) -> Array:
        def stretched(x: Array) -> Array:
            for axis, (size, taps) in enumerate(zip(sizes, self.kernel, strict=True), -len(sizes)):
                x = jnp.repeat(x, taps, axis)
                edges = [(0, 0, 0)] * x.ndim
                edges[axis] = (0, size - x.shape[axis], 0)
                x = lax.pad(x, np.zeros((), x.dtype), edges)
            return x

        chosen = stretched(indices.astype(np.int32))
        return jnp.where(chosen == _places(chosen, sizes), stretched(grad), 0)

    def _spread_along(self, grad: Array, indices: Array, axis: int) -> tuple[Array, Array]:
        """Undo the pooling of `axis`, the last that `indices` count. They come back without it."""
        size, taps, step, pad, gap, count = (field[axis] for field in dataclasses.astuple(self))
        before = max(gap * (taps - 1) - pad, 0)
        # Slices do the cropping: XLA's partitioner aborts on a pad that both dilates and crops.
        edges = [(0, 0, 0)] * grad.ndim
        edges[axis] = (before, max(size + pad - (count - 1) * step - 1, 0), step - 1)
        parts = [
            lax.pad(part, np.zeros((), part.dtype), edges)
            for part in (grad, lax.rem(indices, np.int32(size)), lax.div(indices, np.int32(size)))
        ]
        total, rest = jnp.zeros((), grad.dtype), jnp.zeros((), np.int32)
        for start in (before + pad - tap * gap for tap in range(taps)):
            share, chosen, others = (
                lax.slice_in_dim(part, start, start + size, axis=axis % grad.ndim) for part in parts
            )
            here = chosen == _coordinates(size, axis)
            total += jnp.where(here, share, 0)
            rest = jnp.maximum(rest, jnp.where(here, others, 0))
        return total, rest


def unpool(grad: Array, indices: Array, sizes: tuple[int, ...]) -> Array:
    """The gradient of `adaptive_max_pool`, from the `indices` that it gave for axes of `sizes`."""
    outputs = grad.shape[-len(sizes) :]
    if kernel := _even_kernel(sizes, outputs):
        rank = len(sizes)
        return Windows(sizes, kernel, kernel, (0,) * rank, (1,) * rank, outputs).spread(
            grad, indices
        )
    return _scatter_add(grad, indices, sizes)


def _scatter_add(grad: Array, indices: Array, sizes: tuple[int, ...]) -> Array:
    (grad,), dtype = widen(grad)
    add = jnp.vectorize(
        lambda g, i: jnp.zeros(math.prod(sizes), g.dtype).at[i].add(g), signature="(n),(n)->(m)"
    )
    flat = add(_flatten(grad, len(sizes)), _flatten(indices.astype(np.int32), len(sizes)))
    return flat.reshape(flat.shape[:-1] + sizes).astype(dtype)


def _even_kernel(sizes: Sequence[int], outputs: Sequence[int]) -> tuple[int, ...] | None:
    """The size of the adaptive windows, if they tile the axes."""
    pairs = list(zip(sizes, outputs, strict=True))
    even = all(count and size % count == 0 for size, count in pairs)
    return tuple(size // count for size, count in pairs) if even else None


def _adaptive_taps(size: int, count: int) -> Array:
    """A row of coordinates for each window. A short window repeats its last."""
    if not count:
        return jnp.zeros((0, 1), np.int32)
    return jnp.minimum(*adaptive_windows(size, count))


def _coordinates(length: int, axis: int) -> Array:
    """The numbers below `length`, to broadcast along the negative `axis`."""
    return lax.broadcasted_iota(np.int32, (length,) + (1,) * (-axis - 1), 0)


def _places(x: Array, sizes: tuple[int, ...]) -> Array:
    """Each element's index in the flattened pooled axes."""
    return jnp.broadcast_to(jnp.arange(math.prod(sizes), dtype=np.int32).reshape(sizes), x.shape)


def _pooled_sizes(x: Array, rank: int) -> tuple[int, ...]:
    if not 0 < rank <= x.ndim or 0 in x.shape[-rank:]:
        raise ValueError(f"cannot pool the last {rank} axes of shape {x.shape}")
    return x.shape[-rank:]


def _flatten(x: Array, rank: int) -> Array:
    return x.reshape(*x.shape[:-rank], math.prod(x.shape[-rank:]))


def _selection(x: Array, rank: int, values: Array, indices: Array) -> Selection:
    flat = taken_from(_flatten(x, rank), _flatten(indices, rank), -1, _flatten(values, rank))
    return Selection(flat.reshape(values.shape), indices.astype(widest_int()))


def _larger(left: tuple[Array], right: tuple[Array]) -> tuple[Array]:
    (a,), (b,) = left, right
    return (jnp.where((b > a) | isnan(b), b, a),)


def _better(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
    (a, i), (b, j) = left, right
    keep = jnp.where(isnan(a), ~isnan(b) | (i > j), (a > b) | ((a == b) & (i < j)))
    return jnp.where(keep, a, b), jnp.where(keep, i, j)
