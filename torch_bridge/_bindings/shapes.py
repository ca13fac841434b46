"""Ops that only move elements, and misread an argument."""

from typing import Any

import torch
import torch.nn.functional as F
from jax import Array

from torch_bridge._bindings.arguments import (
    aten,
)
from torch_bridge._dispatch.dtypes import NUMBERS
from torch_bridge._dispatch.examples import with_gradient
from torch_bridge._dispatch.fix import Fix, Kernel

diagonal = Fix(
    "diagonal",
    "takes the last two dimensions when asked for the first two",
    example=lambda x: (x.view(2, 3, 4).diagonal(1), x.view(2, 3, 4).diagonal_scatter(x[:, :2], 1)),
)


def _is_leading(self: torch.Tensor, dim1: int, dim2: int) -> bool:
    return self.ndim > 2 and (dim1 % self.ndim, dim2 % self.ndim) == (0, 1)


@diagonal.compose(
    aten.diagonal.default,
    aten.diagonal_copy.default,
    aten.diagonal_scatter.default,
    when=_is_leading,
)
def _diagonal(stock: Kernel, *values: Any) -> torch.Tensor:
    *tensors, offset, dim1, dim2 = values
    return stock(*tensors, -offset, dim2, dim1)


pixel_shuffle = Fix(
    "pixel_shuffle",
    "reuses the result shape of an earlier call with another factor",
    example=lambda x: [F.pixel_shuffle(x.reshape(1, 4, 2, 3), factor) for factor in (2, 1)],
)


@pixel_shuffle.lower(aten.pixel_shuffle.default)
def _pixel_shuffle(self: Array, upscale_factor: int) -> Array:
    *batch, channels, height, width = self.shape
    channels //= upscale_factor**2
    blocks = self.reshape(*batch, channels, upscale_factor, upscale_factor, height, width)
    blocks = blocks.transpose(*range(len(batch) + 1), -2, -4, -1, -3)
    return blocks.reshape(*batch, channels, height * upscale_factor, width * upscale_factor)


pad = Fix(
    "pad",
    "`reflect` and `replicate` fail on negative padding",
    dtypes=NUMBERS,
    example=with_gradient(lambda x: F.pad(F.pad(x, (-1, 2), "reflect"), (2, -1), "replicate")),
)


def _crops(padding: list[int]) -> bool:
    return min(padding) < 0


@pad.compose(
    aten.reflection_pad1d.default,
    aten.reflection_pad2d.default,
    aten.reflection_pad3d.default,
    aten.replication_pad1d.default,
    aten.replication_pad2d.default,
    aten.replication_pad3d.default,
    when=_crops,
)
def _pad(stock: Kernel, self: torch.Tensor, padding: list[int]) -> torch.Tensor:
    padded = stock(self, [max(side, 0) for side in padding])
    return torch.constant_pad_nd(padded, [min(side, 0) for side in padding])


@pad.compose(
    aten.reflection_pad1d_backward.default,
    aten.reflection_pad2d_backward.default,
    aten.reflection_pad3d_backward.default,
    aten.replication_pad1d_backward.default,
    aten.replication_pad2d_backward.default,
    aten.replication_pad3d_backward.default,
    when=_crops,
)
def _pad_backward(
    stock: Kernel, grad_output: torch.Tensor, self: torch.Tensor, padding: list[int]
) -> torch.Tensor:
    uncropped = torch.constant_pad_nd(grad_output, [max(-side, 0) for side in padding])
    return stock(uncropped, self, [max(side, 0) for side in padding])


repeat = Fix(
    "repeat", "fails on a count of 0, and so does `tile`", example=lambda x: x.repeat(0, 2)
)


def _has_no_repeat(repeats: list[int]) -> bool:
    return 0 in repeats


@repeat.compose(aten.repeat.default, when=_has_no_repeat)
def _repeat(self: torch.Tensor, repeats: list[int]) -> torch.Tensor:
    shape = (1,) * (len(repeats) - self.ndim) + self.shape
    return self.new_empty([size * count for size, count in zip(shape, repeats, strict=True)])


zero_dim = Fix(
    "zero_dim",
    "`gather`, `scatter`, `any` and their kin fail on a 0-d tensor, or an index of another rank",
    example=lambda x: (x[0].gather(0, x.new_ones((), dtype=torch.int64)), x[0, 0].any(0)),
)


def _is_0d(self: torch.Tensor) -> bool:
    return not self.ndim


@zero_dim.compose(
    aten.any.dim,
    aten.all.dim,
    aten.flip.default,
    aten.scatter.src,
    aten.scatter.value,
    aten.scatter_add.default,
    aten.index_add.default,
    aten.index_copy.default,
    aten.index_select.default,
    when=_is_0d,
)
def _as_one_element(stock: Kernel, *values: Any) -> torch.Tensor:
    lines = (torch.view_copy(v, [-1]) if isinstance(v, torch.Tensor) else v for v in values)
    return torch.view_copy(stock(*lines), [])


def _has_other_rank(self: torch.Tensor, index: torch.Tensor) -> bool:
    return not 0 < self.ndim == index.ndim


@zero_dim.compose(aten.gather.default, when=_has_other_rank)
def _gather(
    stock: Kernel, self: torch.Tensor, _dim: int, index: torch.Tensor, sparse_grad: bool
) -> torch.Tensor:
    if not index.numel():
        return self.new_empty(index.shape)
    line, places = (torch.view_copy(tensor, [-1]) for tensor in (self, index))
    return torch.view_copy(stock(line, 0, places, sparse_grad), index.shape)
