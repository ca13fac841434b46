"""Example arguments for every array function of `xla_ops`, at any size and dtype."""

# ruff: noqa: SIM905  # as lists, the names would take a line each

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from stablehlo._call import Call
from xla_ops.internal import array_functions

Shape = tuple[int, ...]
Draw = Callable[[np.random.Generator, Shape], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Input:
    """An array argument. It takes no memory until its values are drawn."""

    shape: Shape
    dtype: np.dtype
    draw: Draw


class Example(Call):
    """A typical call of an op. `example(*example.arrays())` runs it."""

    @property
    def elementwise(self) -> bool:
        return self.fn.__name__ in _ELEMENTWISE

    def arrays(self, seed: int = 0) -> list[np.ndarray]:
        """Valid values for `inputs`: indices in range, offsets in order, no integer zero."""
        rng = np.random.default_rng(seed)
        return [np.asarray(x.draw(rng, x.shape)).astype(x.dtype) for x in self.inputs]


_UNARY = """celu elu gelu hardsigmoid hardswish hardtanh isfinite isinf isnan isneginf isposinf
    leaky_relu log_sigmoid logit nan_to_num relu selu signbit softshrink tril triu""".split()
_BINARY = """copysign floor_divide fmax fmin heaviside hypot logaddexp logaddexp2 maximum minimum
    multiply nextafter power remainder trunc_divide""".split()
_ELEMENTWISE = {*_UNARY, *_BINARY, "clamp", "lerp", "saturating_cast", "threshold"}
_ALONG_ROWS = """amax amin argmax argmin count_nonzero cummax cummin cumprod cumsum log_softmax
    logcumsumexp logsumexp max_with_indices mean median min_with_indices nanmean nanmedian nansum
    prod softmax sort std sum var vector_norm""".split()
_JAGGED = "amax amin argmax argmin logsumexp max mean min softmax sum".split()
_REDUCES = ("sum", "prod", "mean", "amax")
_TYPICAL_ROW = 16


def examples(shape: tuple[int, int], dtype: DTypeLike) -> dict[str, Example]:
    """A call of each op, whose largest array has about the elements of a matrix of `shape`.

    The key is the op's name, followed by ":mode" for an op whose modes run different code.

    >>> example = examples((4, 8), "float32")["amax"]
    >>> example(*example.arrays()).shape
    (4,)
    """
    rows, columns = shape
    if min(shape) < 4:
        raise ValueError(f"the examples need at least 4 rows and 4 columns, got {shape}")
    element = jnp.dtype(dtype)
    functions, found = array_functions(), {}

    def add(key: str, *args: Any, **kwargs: Any) -> None:
        found[key] = Example(functions[key.partition(":")[0]], *args, **kwargs)

    def data(*shape: int, ordered: bool = False) -> Input:
        def draw(rng: np.random.Generator, shape: Shape) -> np.ndarray:
            values = _values(rng, shape, element)
            return np.sort(values) if ordered else values

        return Input(shape, element, draw)

    x, row, scalar = data(rows, columns), data(columns), data()
    for name in _UNARY:
        add(name, x)
    for name in (*_BINARY, "equal", "smooth_l1_loss"):
        add(name, x, x)
    for name in _ALONG_ROWS:
        add(name, x, axis=1)
    add("clamp", x, scalar, scalar)
    add("threshold", x, scalar, scalar)
    add("lerp", x, x, scalar)
    add("saturating_cast", x, np.int32 if jnp.issubdtype(element, jnp.inexact) else np.int8)

    add("topk", x, min(8, columns))
    add("kthvalue", x, columns // 2)
    add("searchsorted", data(columns, ordered=True), x)
    add("isin", x, row)
    add("nll_loss", x, _indices((rows,), columns), row)
    add("cdist", data(rows, 32), data(columns, 32))
    add("pdist", data(math.isqrt(rows * columns), 32))

    add("layer_norm", x, columns, row, row)
    add("batch_norm", x, None, None, row, row)
    add("group_norm", x, math.gcd(columns, 32, columns // 2), row, row)

    # A batch of square images, at most 64 wide, with up to 64 channels.
    side = min(64, math.isqrt(rows * columns))
    channels = math.gcd(64, planes := rows * columns // side**2)
    images = data(planes // channels, channels, side, side)
    add("max_pool", images, (3, 3), 2, 1)
    add("avg_pool", images, (3, 3), 2, 1)
    add("adaptive_max_pool", images, (side // 3 + 1,) * 2)
    add("resize_nearest", images, (side * 3 // 4,) * 2)
    add("resize_linear", images, (side * 3 // 4,) * 2)

    count = max(rows // _TYPICAL_ROW, 2)
    for reduce in _REDUCES:
        add(f"scatter_reduce:{reduce}", x, 0, _indices(shape, rows), x, reduce)
        add(f"index_reduce:{reduce}", x, 0, _indices((rows,), rows), x, reduce)
    for mode in ("sum", "mean", "max"):
        add(
            f"embedding_bag:{mode}",
            x,
            _indices((rows,), rows),
            _offsets(count, rows, with_end=False),
            mode,
        )

    offsets, width = _offsets(count, rows, with_end=True), -(-rows // count)
    for name in _JAGGED:
        add(f"jagged_{name}", x, offsets)
    add("jagged_to_padded", x, offsets, scalar, max_length=width)
    add("jagged_from_padded", data(count, width, columns), offsets, total_length=rows)
    return dict(sorted(found.items()))


def _values(rng: np.random.Generator, shape: Shape, dtype: np.dtype) -> np.ndarray:
    if dtype == np.bool_:
        return rng.integers(0, 2, shape)
    if jnp.issubdtype(dtype, jnp.integer):
        return rng.integers(1, 100, shape)
    real = rng.standard_normal(shape)
    return real + 1j * rng.standard_normal(shape) if dtype.kind == "c" else real


def _indices(shape: Shape, limit: int) -> Input:
    return Input(shape, np.dtype(np.int64), lambda rng, shape: rng.integers(0, limit, shape))


def _offsets(count: int, total: int, *, with_end: bool) -> Input:
    """Where each of `count` even rows starts among `total` values, and where the last ends."""
    size = count + with_end
    return Input((size,), np.dtype(np.int64), lambda *_: np.arange(size) * total // count)
