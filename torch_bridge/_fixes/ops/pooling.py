"""Pooling. The 1-d ops call the 2-d ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jax import Array

import xla_ops
from torch_bridge._dispatch.dtypes import FLOATS, NUMBERS
from torch_bridge._dispatch.examples import with_gradient
from torch_bridge._dispatch.fix import Fix
from torch_bridge._dispatch.kernels import torch_autograd
from torch_bridge._fixes.arguments import Sizes, aten, is_half
from torch_bridge._fixes.ops.backward import backward_of
from xla_ops.internal import Windows, resize, resize_backward, unpool


def _per_axis(kernel_size: Sizes, rank: int) -> Sizes:
    """One size stands for every axis. The other options take their rank from this one."""
    return tuple(np.broadcast_to(kernel_size, rank).tolist())


max_pool = Fix(
    "max_pool",
    "gives a wrong or out-of-range index, and gradient, at NaN and -inf",
    on_host=True,
    dtypes=NUMBERS,
    example=lambda x: (
        F.max_pool2d(x[None], (1, 2), return_indices=True),
        with_gradient(lambda x: F.max_pool2d(x[None], 2, 1, dilation=2))(x),
    ),
)
max_pool.wrap(aten.max_pool2d.default, aten.max_pool3d.default, key="AutogradXLA")(torch_autograd)


@max_pool.lower(aten.max_pool2d_with_indices.default)
def _max_pool2d(
    self: Array, kernel_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> tuple[Array, Array]:
    kernel = _per_axis(kernel_size, 2)
    return xla_ops.max_pool(self, kernel, stride or None, padding, dilation, ceil_mode=ceil_mode)


@max_pool.lower(aten.max_pool2d_with_indices_backward.default)
def _max_pool2d_backward(
    grad_output: Array, self: Array, kernel_size: Sizes, stride: Sizes, *rest: Any
) -> Array:
    *options, indices = rest
    windows = Windows.over(self, _per_axis(kernel_size, 2), stride or None, *options)
    return windows.spread(grad_output, indices)


@max_pool.lower(aten.max_pool3d_with_indices.default)
def _max_pool3d(
    self: Array, kernel_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> tuple[Array, Array]:
    kernel = _per_axis(kernel_size, 3)
    return xla_ops.max_pool(self, kernel, stride or None, padding, dilation, ceil_mode=ceil_mode)


@max_pool.lower(aten.max_pool3d_with_indices_backward.default)
def _max_pool3d_backward(
    grad_output: Array, self: Array, kernel_size: Sizes, stride: Sizes, *rest: Any
) -> Array:
    *options, indices = rest
    windows = Windows.over(self, _per_axis(kernel_size, 3), stride or None, *options)
    return windows.spread(grad_output, indices)


adaptive_max_pool = Fix(
    "adaptive_max_pool",
    "its index and gradient pass over NaN",
    on_host=True,
    dtypes=FLOATS,
    example=lambda x: [
        F.adaptive_max_pool2d(x[None], size, return_indices=True) for size in (2, 3)
    ],
)


@adaptive_max_pool.lower(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def _adaptive_max_pool(self: Array, output_size: Sizes) -> tuple[Array, Array]:
    return xla_ops.adaptive_max_pool(self, output_size)


@adaptive_max_pool.lower(aten.adaptive_max_pool2d_backward.default)
def _adaptive_max_pool2d_backward(grad_output: Array, self: Array, indices: Array) -> Array:
    return unpool(grad_output, indices, self.shape[-2:])


@adaptive_max_pool.lower(aten.adaptive_max_pool3d_backward.default)
def _adaptive_max_pool3d_backward(grad_output: Array, self: Array, indices: Array) -> Array:
    return unpool(grad_output, indices, self.shape[-3:])


avg_pool = Fix(
    "avg_pool",
    "ignores `divisor_override` at the edges; adds 16-bit floats in 16 bits; integers give 0",
    on_host=True,
    dtypes=(*FLOATS, torch.int64),
    example=with_gradient(lambda x: F.avg_pool2d(x[None, 3:], 3, 2, 1, True, False, 4)),
)


def _avg_pool(
    x: Array,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: Array | None,
) -> Array:
    return xla_ops.avg_pool(
        x,
        kernel,
        stride or None,
        padding,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        divisor_override=divisor_override,
    )


@avg_pool.lower(aten.avg_pool2d.default)
def _avg_pool2d(self: Array, kernel_size: Sizes, *options: Any) -> Array:
    return _avg_pool(self, _per_axis(kernel_size, 2), *options)


@avg_pool.lower(aten.avg_pool2d_backward.default)
def _avg_pool2d_backward(grad_output: Array, self: Array, *options: Any) -> Array:
    return backward_of(_avg_pool2d)(grad_output, self, *options)


@avg_pool.lower(aten.avg_pool3d.default)
def _avg_pool3d(self: Array, kernel_size: Sizes, *options: Any) -> Array:
    return _avg_pool(self, _per_axis(kernel_size, 3), *options)


@avg_pool.lower(aten.avg_pool3d_backward.default)
def _avg_pool3d_backward(grad_output: Array, self: Array, *options: Any) -> Array:
    return backward_of(_avg_pool3d)(grad_output, self, *options)


adaptive_avg_pool = Fix(
    "adaptive_avg_pool",
    "adds 16-bit floats in 16 bits",
    on_host=True,
    float64_on_tpu=False,
    dtypes=FLOATS,
    example=lambda x: (
        F.adaptive_avg_pool2d(x[2, 0].expand(1, 32, 32), 2),
        with_gradient(lambda x: F.adaptive_avg_pool2d(x[None], (3, 4)))(x),
    ),
)


def _is_uneven(pooled: Sequence[int], x: torch.Tensor) -> bool:
    pairs = zip(pooled, x.shape[-len(pooled) :], strict=True)
    return 0 not in (*pooled, *x.shape) and any(size % count for count, size in pairs)


def _is_half_or_uneven(self: torch.Tensor, output_size: list[int]) -> bool:
    return (is_half(self) and 0 not in (*output_size, *self.shape)) or _is_uneven(output_size, self)


@adaptive_avg_pool.lower(
    aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default, when=_is_half_or_uneven
)
def _adaptive_avg_pool(self: Array, output_size: Sizes) -> Array:
    kernel, rest = np.divmod(self.shape[-len(output_size) :], output_size)
    if rest.any():
        return resize(self, output_size, "area", False, None)
    return xla_ops.avg_pool(self, kernel.tolist())


def _is_uneven_2d(grad_output: torch.Tensor, self: torch.Tensor) -> bool:
    return _is_uneven(grad_output.shape[-2:], self)


def _is_uneven_3d(grad_output: torch.Tensor, self: torch.Tensor) -> bool:
    return _is_uneven(grad_output.shape[-3:], self)


@adaptive_avg_pool.lower(aten._adaptive_avg_pool2d_backward.default, when=_is_uneven_2d)
def _adaptive_avg_pool2d_backward(grad_output: Array, self: Array) -> Array:
    return resize_backward(grad_output, self.shape, "area", False, [None] * 2)


@adaptive_avg_pool.lower(aten._adaptive_avg_pool3d_backward.default, when=_is_uneven_3d)
def _adaptive_avg_pool3d_backward(grad_output: Array, self: Array) -> Array:
    return resize_backward(grad_output, self.shape, "area", False, [None] * 3)
