"""Example arguments for every array function of `xla_ops`, at any size and dtype.

A function's signature gives its example. Only one whose arguments have to fit each other, or whose
defaults would skip its main work, has an entry here.
"""

import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, get_args, get_origin

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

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

    def arrays(self, seed: int = 0) -> list[np.ndarray]:
        """Valid values for `inputs`: indices in range, offsets in order, no integer zero."""
        rng = np.random.default_rng(seed)
        return [np.asarray(x.draw(rng, x.shape)).astype(x.dtype) for x in self.inputs]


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
    add("clamp", x, scalar, scalar)
    add("threshold", x, scalar, scalar)
    add("lerp", x, x, scalar)
    add("saturating_cast", x, np.int32 if jnp.issubdtype(element, jnp.inexact) else np.int8)

    add("topk", x, min(8, columns))
    add("kthvalue", x, columns // 2)
    add("searchsorted", data(columns, ordered=True), x)
    add("isin", x, row)
    add("nll_loss", x, _indices((rows,), columns), row)
    add("cross_entropy", x, _indices((rows,), columns), row, label_smoothing=0.1)
    steps, labels = _constant((2,), rows // 2), _constant((2,), rows // 4)
    add("ctc_loss", data(rows // 2, 2, columns), _constant((2, rows // 4), 1), steps, labels)
    add("scaled_dot_product_attention", x, x, x, is_causal=True)
    add("cdist", data(rows, 32), data(columns, 32))
    add("pdist", data(math.isqrt(rows * columns), 32))

    add("layer_norm", x, columns, row, row)
    add("rms_norm", x, columns, row)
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
    add("resize_cubic", images, (side * 3 // 4,) * 2)
    add("grid_sample", images, data(images.shape[0], side, side // 2, 2))
    add("resize_linear", images, (side * 3 // 4,) * 2)
    boxes = Input((min(rows, 512), 5), element, lambda rng, shape: _boxes(rng, shape, side))
    add("roi_align:adaptive", images, boxes, 2)
    add("roi_align:fixed", images, boxes, 2, sampling_ratio=2)
    add("nms", dataclasses.replace(boxes, shape=(rows, 4)), data(rows), 0.5)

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
    add("jagged_to_padded", x, offsets, scalar, max_length=width)
    add("jagged_from_padded", data(count, width, columns), offsets, total_length=rows)

    by_name = {"axis": 1, "offsets": offsets}
    by_type = {ArrayLike: x, int: 2, float: 0.5, bool: True, DTypeLike: element}
    for name in functions.keys() - {key.partition(":")[0] for key in found}:
        args, kwargs = _from_signature(functions[name], by_name, by_type)
        add(name, *args, **kwargs)
    return dict(sorted(found.items()))


def _from_signature(
    fn: Callable[..., Any], by_name: Mapping[str, Any], by_type: Mapping[Any, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """A value for each parameter that is in `by_name` or has no default."""
    args, kwargs = [], {}
    for name, parameter in inspect.signature(fn, eval_str=True).parameters.items():
        kind, required = parameter.annotation, parameter.default is parameter.empty
        if name in by_name:
            value = by_name[name]
        elif not required:
            continue
        elif kind in by_type:
            value = by_type[kind]
        elif get_origin(kind) is Literal:
            value = get_args(kind)[0]
        else:
            raise TypeError(f"no example for {name!r} of {fn.__name__}; add one to {__name__}")
        if required and parameter.kind is not parameter.KEYWORD_ONLY:
            args.append(value)
        else:
            kwargs[name] = value
    return args, kwargs


def _values(rng: np.random.Generator, shape: Shape, dtype: np.dtype) -> np.ndarray:
    if dtype == np.bool_:
        return rng.integers(0, 2, shape)
    if jnp.issubdtype(dtype, jnp.integer):
        return rng.integers(1, 100, shape)
    real = rng.standard_normal(shape)
    return real + 1j * rng.standard_normal(shape) if dtype.kind == "c" else real


def _boxes(rng: np.random.Generator, shape: Shape, side: int) -> np.ndarray:
    """Corners in order. A fifth column comes first, and names image 0."""
    corners = np.sort(rng.uniform(0, side, (shape[0], 2, 2)), 1).reshape(-1, 4)
    return np.pad(corners, ((0, 0), (shape[1] - 4, 0)))


def _indices(shape: Shape, limit: int) -> Input:
    return Input(shape, np.dtype(np.int64), lambda rng, shape: rng.integers(0, limit, shape))


def _constant(shape: Shape, value: int) -> Input:
    return Input(shape, np.dtype(np.int64), lambda _, shape: np.full(shape, value))


def _offsets(count: int, total: int, *, with_end: bool) -> Input:
    """Where each of `count` even rows starts among `total` values, and where the last ends."""
    size = count + with_end
    return Input((size,), np.dtype(np.int64), lambda *_: np.arange(size) * total // count)
