"""Pooling over the trailing axes, as many as `kernel_size` or `output_size` has entries."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from xla_ops._arithmetic import trunc_divide
from xla_ops._derivatives import taken_from
from xla_ops._dtypes import max_identity
from xla_ops._extremes import Selection, amax
from xla_ops._predicates import isnan
from xla_ops._promotion import is_exact, widen, widest_int

Sizes = int | Sequence[int]
_NO_INDEX = np.int32(2**31 - 1)
# Up to this many taps, a window's gradient is cheaper as shifted selects than as a scatter.
_SMALL_WINDOW = 9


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

    >>> [part.tolist() for part in max_pool(jnp.array([-jnp.inf, -jnp.inf, 1, jnp.nan]), [2])]
    [[-inf, nan], [0, 3]]
    """
    x = jnp.asarray(x)
    windows = Windows.over(x, kernel_size, stride, padding, dilation, ceil_mode)
    frozen = lax.stop_gradient(x)
    places = jnp.arange(math.prod(windows.sizes), dtype=np.int32)
    places = jnp.broadcast_to(places.reshape(windows.sizes), x.shape)
    # The TPU compiler aborts on a `reduce_window` over pairs that hold a 64-bit value.
    reduce = windows.fold if x.dtype.itemsize == 8 else windows.reduce
    # The values have a reduction of their own, so that unused indices cost nothing.
    (values,) = reduce((frozen,), (max_identity(x.dtype),), _larger)
    _, indices = reduce((frozen, places), (max_identity(x.dtype), _NO_INDEX), _better)
    return _selection(x, len(windows.sizes), values, indices)


def adaptive_max_pool(x: ArrayLike, output_size: Sequence[int]) -> Selection:
    """`max_pool` with windows chosen to give `output_size`.

    >>> adaptive_max_pool(jnp.array([1.0, jnp.nan, 3.0]), [2]).indices.tolist()
    [1, 1]
    """
    x = jnp.asarray(x)
    rank = len(output_size)
    sizes = _pooled_sizes(x, rank)
    pairs = list(zip(sizes, output_size, strict=True))
    if all(out and size % out == 0 for size, out in pairs):
        return max_pool(x, [size // out for size, out in pairs])
    # Windows differ in length, so a short one repeats its last element.
    places = np.zeros((1,) * (2 * rank), np.int32)
    for axis, (size, out) in enumerate(pairs):
        first, last = np.arange(out) * size // out, ((np.arange(out) + 1) * size - 1) // out
        taps = np.minimum(
            first[:, None] + np.arange((last - first).max(initial=0) + 1), last[:, None]
        )
        others = [other for other in range(2 * rank) if other not in (axis, rank + axis)]
        places = places * size + np.expand_dims(taps, others).astype(np.int32)
    places = places.reshape(*output_size, math.prod(places.shape[rank:]))
    gathered = _flatten(lax.stop_gradient(x), rank)[..., places]
    values = amax(gathered, -1)
    last_nan = jnp.where(isnan(gathered), places, -1).max(-1)
    first_peak = jnp.where(gathered == values[..., None], places, _NO_INDEX).min(-1)
    return _selection(x, rank, values, jnp.where(last_nan >= 0, last_nan, first_peak))


def avg_pool(
    x: ArrayLike,
    kernel_size: Sequence[int],
    stride: Sizes | None = None,
    padding: Sizes = 0,
    *,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    """Each window's sum over its size, or over `divisor_override`. Integers are truncated.

    >>> avg_pool(jnp.array([6e4, 6e4], jnp.float16), [2], divisor_override=4).tolist()
    [30000.0]
    """
    (x,), dtype = widen(x)
    if divisor_override == 0:
        raise ValueError("avg_pool needs a divisor_override that is not 0")
    windows = Windows.over(x, kernel_size, stride, padding, 1, ceil_mode)
    totals = windows.reduce(x, np.zeros((), x.dtype), lax.add)
    divisor = jnp.asarray(divisor_override or windows.counts(count_include_pad), x.dtype)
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

    def counts(self, include_padding: bool) -> np.ndarray | int:
        """How many elements each window covers."""
        lengths = []
        for size, taps, step, pad, _, count in zip(*dataclasses.astuple(self), strict=True):
            starts, margin = np.arange(count) * step - pad, pad * include_padding
            lengths.append(np.minimum(starts + taps, size + margin) - np.maximum(starts, -margin))
        counts = functools.reduce(np.multiply.outer, lengths)
        return int(counts.max()) if counts.min() == counts.max() else counts

    def spread(self, grad: Array, indices: Array) -> Array:
        """`unpool`, for the `indices` of these windows."""
        if math.prod(self.kernel) > _SMALL_WINDOW:
            return unpool(grad, indices, self.sizes)
        (grad,), dtype = widen(grad)
        lead = grad.ndim - len(self.sizes)
        total = jnp.zeros(grad.shape[:lead] + self.sizes, grad.dtype)
        for tap in itertools.product(*map(range, self.kernel)):
            place, edges = jnp.zeros((), np.int32), [(0, 0, 0)] * lead
            for at, size, _, step, pad, gap, count in zip(
                tap, *dataclasses.astuple(self), strict=True
            ):
                first = at * gap - pad
                place = place[..., None] * size + first + step * jnp.arange(count, dtype=np.int32)
                edges.append((first, size - first - (count - 1) * step - 1, step - 1))
            chosen = jnp.where(indices.astype(np.int32) == place, grad, 0)
            total += lax.pad(chosen, np.zeros((), grad.dtype), edges)
        return total.astype(dtype)


def unpool(grad: Array, indices: Array, sizes: tuple[int, ...]) -> Array:
    """Add each element of `grad` to the place that its index names in the pooled axes."""
    (grad,), dtype = widen(grad)
    add = jnp.vectorize(
        lambda g, i: jnp.zeros(math.prod(sizes), g.dtype).at[i].add(g), signature="(n),(n)->(m)"
    )
    flat = add(_flatten(grad, len(sizes)), _flatten(indices.astype(np.int32), len(sizes)))
    return flat.reshape(flat.shape[:-1] + sizes).astype(dtype)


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
