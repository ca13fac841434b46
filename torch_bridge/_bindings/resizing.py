"""Resizing images."""

from typing import Any

import jax.numpy as jnp
import torch
import torch.nn.functional as F
from jax import Array

import xla_ops
from torch_bridge._bindings.arguments import Sizes, aten
from torch_bridge._bindings.gradients import backward_of
from torch_bridge._dispatch.dtypes import FLOATS
from torch_bridge._dispatch.examples import with_gradient
from torch_bridge._dispatch.fix import Fix

_SCALES = ["scales_h", "scales_w"]
_DTYPES = (*FLOATS, torch.uint8)
Scale = float | None

upsample_nearest = Fix(
    "upsample_nearest",
    "picks other pixels",
    on_host=True,
    dtypes=_DTYPES,
    example=with_gradient(lambda x: F.interpolate(x[None, None], scale_factor=1.7)),
)


@upsample_nearest.lower(aten.upsample_nearest2d.default, static=_SCALES)
def _upsample_nearest2d(self: Array, output_size: Sizes, scales_h: Scale, scales_w: Scale) -> Array:
    return xla_ops.resize_nearest(self, output_size, scales=(scales_h, scales_w))


@upsample_nearest.lower(aten.upsample_nearest2d_backward.default, static=_SCALES)
def _upsample_nearest2d_backward(
    grad_output: Array, output_size: Sizes, input_size: Sizes, *scales: Scale
) -> Array:
    image = jnp.zeros(input_size, grad_output.dtype)
    return backward_of(_upsample_nearest2d)(grad_output, image, output_size, *scales)


upsample_bilinear = Fix(
    "upsample_bilinear",
    "one NaN spoils the whole image; uint8 is rounded otherwise",
    on_host=True,
    dtypes=_DTYPES,
    example=with_gradient(
        lambda x: F.interpolate(x[None, None], scale_factor=1.7, mode="bilinear")
    ),
)


@upsample_bilinear.lower(aten.upsample_bilinear2d.default, static=_SCALES)
def _upsample_bilinear2d(
    self: Array, output_size: Sizes, align_corners: bool, scales_h: Scale, scales_w: Scale
) -> Array:
    scales = scales_h, scales_w
    return xla_ops.resize_linear(self, output_size, align_corners=align_corners, scales=scales)


@upsample_bilinear.lower(aten.upsample_bilinear2d_backward.default, static=_SCALES)
def _upsample_bilinear2d_backward(
    grad_output: Array, output_size: Sizes, input_size: Sizes, *options: Any
) -> Array:
    image = jnp.zeros(input_size, grad_output.dtype)
    return backward_of(_upsample_bilinear2d)(grad_output, image, output_size, *options)
