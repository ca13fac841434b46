"""Ops that only move elements."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jax import Array

from torch_bridge._dispatch.dtypes import NUMBERS
from torch_bridge._dispatch.examples import with_gradient
from torch_bridge._dispatch.fix import Fix, Kernel, host_op
from torch_bridge._fixes.arguments import aten
from torch_bridge._runtime import xla

diagonal = Fix(
    "diagonal",
    "takes the last two dimensions when asked for the first two; fails to write an empty one",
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


@diagonal.wrap(aten.diagonal_scatter.default)
def _diagonal_scatter(stock: Kernel, self: torch.Tensor, src: torch.Tensor, *place: int) -> Any:
    """torch_xla cannot lower a write to a diagonal that lies outside the matrix."""
    if (
        not src.numel()
        and src.shape == self.new_empty(self.shape, device="meta").diagonal(*place).shape
    ):
        return self.clone()
    return stock(self, src, *place)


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


def _refuses_three_dimensions(x: torch.Tensor) -> bool:
    try:
        torch.t_copy(x[None])
    except RuntimeError:
        return True
    return False


t_copy = Fix(
    "t_copy",
    "takes more than two dimensions",
    dtypes=(torch.float32,),
    example=_refuses_three_dimensions,
)


# Up here it costs `t`, and so every linear layer, nothing.
@t_copy.wrap(aten.t_copy.default, key="AutogradXLA")
def _t_copy(stock: Kernel, self: torch.Tensor) -> torch.Tensor:
    if self.ndim > 2:
        raise RuntimeError(f"t_copy() takes at most 2 dimensions, but got {self.ndim}")
    return stock(self)


channel_shuffle = host_op("channel_shuffle", example=lambda x: F.channel_shuffle(x[None], 2))


@channel_shuffle.lower(aten.channel_shuffle.default)
def _channel_shuffle(self: Array, groups: int) -> Array:
    batch, channels, *rest = self.shape
    return self.reshape(batch, groups, channels // groups, *rest).swapaxes(1, 2).reshape(self.shape)


view_dtype = host_op("view_dtype", dtypes=NUMBERS, example=lambda x: x[2:].view(torch.int16))


def _can_be_recast(self: torch.Tensor, dtype: torch.dtype) -> bool:
    """A TPU has 64-bit types only as pairs."""
    emulated = xla.platform() == "tpu" and 8 in (self.itemsize, dtype.itemsize)
    return self.dtype in NUMBERS and dtype in NUMBERS and not emulated


@view_dtype.lower(aten.view_copy.dtype, when=_can_be_recast)
def _view_dtype(self: Array, dtype: np.dtype) -> Array:
    return self.view(dtype)


zero_dim = Fix(
    "zero_dim",
    "`squeeze`, `index_select`, `roll` and their kin fail on 0-d or empty tensors",
    example=lambda x: (x[0, 0].any(0), x[0, 0].squeeze(0)),
)


def _is_0d(self: torch.Tensor) -> bool:
    return not self.ndim


@zero_dim.compose(
    aten.any.dim,
    aten.all.dim,
    aten.flip.default,
    aten.index_add.default,
    aten.index_copy.default,
    aten.index_select.default,
    when=_is_0d,
)
def _as_one_element(stock: Kernel, *values: Any) -> torch.Tensor:
    lines = (torch.view_copy(v, [-1]) if isinstance(v, torch.Tensor) else v for v in values)
    return torch.view_copy(stock(*lines), [])


@zero_dim.compose(aten.squeeze_copy.dim, aten.squeeze_copy.dims, when=_is_0d)
def _squeeze_copy(self: torch.Tensor, _dim: int | list[int]) -> torch.Tensor:
    return self.clone()


def _is_empty(self: torch.Tensor) -> bool:
    return not self.numel()


# This one stays out of the example, because torch_xla divides by zero and ends the process.
@zero_dim.compose(aten.roll.default, when=_is_empty)
def _roll(self: torch.Tensor, _shifts: list[int], _dims: list[int]) -> torch.Tensor:
    return self.clone()
