"""Ops that only move elements, and misread an argument."""

from typing import Any

import torch
import torch.nn.functional as F
from jax import Array

from torch_bridge._edges import with_gradient
from torch_bridge._kernel import Kernel
from torch_bridge._registry import NUMBERS, REALS, Fix

diagonal = Fix(
    "diagonal",
    "takes the last two dimensions when asked for the first two",
    REALS,
    lambda x: (x.view(2, 3, 4).diagonal(1), x.view(2, 3, 4).diagonal_scatter(x[:, :2], 1)),
)


def _is_leading(x: torch.Tensor, *rest: Any) -> bool:
    return x.ndim > 2 and (rest[-2] % x.ndim, rest[-1] % x.ndim) == (0, 1)


@diagonal.compose("diagonal", "diagonal_copy", "diagonal_scatter", when=_is_leading)
def _diagonal(stock: Kernel, *values: Any) -> torch.Tensor:
    *tensors, offset, dim1, dim2 = values
    return stock(*tensors, -offset, dim2, dim1)


pixel_shuffle = Fix(
    "pixel_shuffle",
    "reuses the result shape of an earlier call with another factor",
    REALS,
    lambda x: [F.pixel_shuffle(x.reshape(1, 4, 2, 3), factor) for factor in (2, 1)],
)


@pixel_shuffle.lower()
def _pixel_shuffle(x: Array, factor: int) -> Array:
    *batch, channels, height, width = x.shape
    channels //= factor**2
    blocks = x.reshape(*batch, channels, factor, factor, height, width)
    order = (*range(len(batch) + 1), -2, -4, -1, -3)
    return blocks.transpose(order).reshape(*batch, channels, height * factor, width * factor)


pad = Fix(
    "pad",
    "`reflect` and `replicate` fail on negative padding",
    NUMBERS,
    with_gradient(lambda x: F.pad(F.pad(x, (-1, 2), "reflect"), (2, -1), "replicate")),
)


def _crops(*values: Any) -> bool:
    return min(values[-1]) < 0


def _pad(stock: Kernel, x: torch.Tensor, padding: list[int]) -> torch.Tensor:
    padded = stock(x, [max(side, 0) for side in padding])
    return torch.constant_pad_nd(padded, [min(side, 0) for side in padding])


def _pad_backward(
    stock: Kernel, grad: torch.Tensor, x: torch.Tensor, padding: list[int]
) -> torch.Tensor:
    uncropped = torch.constant_pad_nd(grad, [max(-side, 0) for side in padding])
    return stock(uncropped, x, [max(side, 0) for side in padding])


for _op in (f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)):
    pad.compose(_op, when=_crops)(_pad)
    pad.compose(f"{_op}_backward", when=_crops)(_pad_backward)

repeat = Fix("repeat", "fails on a count of 0, and so does `tile`", REALS, lambda x: x.repeat(0, 2))


@repeat.compose(when=lambda x, counts: 0 in counts)
def _repeat(stock: Kernel, x: torch.Tensor, counts: list[int]) -> torch.Tensor:
    shape = (1,) * (len(counts) - x.ndim) + x.shape
    return x.new_empty([size * count for size, count in zip(shape, counts, strict=True)])


zero_dim = Fix(
    "zero_dim",
    "`gather`, `scatter`, `any` and their kin fail on a 0-d tensor, or an index of another rank",
    REALS,
    lambda x: (x[0].gather(0, x.new_ones((), dtype=torch.int64)), x[0, 0].any(0)),
)


@zero_dim.compose(
    *("any.dim", "all.dim", "flip", "scatter.src", "scatter.value", "scatter_add"),
    *("index_add", "index_copy", "index_select"),
    when=lambda x, *_: not x.ndim,
)
def _as_one_element(stock: Kernel, *values: Any) -> torch.Tensor:
    lines = (torch.view_copy(v, [-1]) if isinstance(v, torch.Tensor) else v for v in values)
    return torch.view_copy(stock(*lines), [])


@zero_dim.compose("gather", when=lambda x, dim, index, sparse: not 0 < x.ndim == index.ndim)
def _gather(
    stock: Kernel, x: torch.Tensor, dim: int, index: torch.Tensor, sparse: bool
) -> torch.Tensor:
    if not index.numel():
        return x.new_empty(index.shape)
    line, places = (torch.view_copy(tensor, [-1]) for tensor in (x, index))
    return torch.view_copy(stock(line, 0, places, sparse), index.shape)
