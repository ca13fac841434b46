"""Resizing images."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import torch
import torch.nn.functional as F
from jax import Array

import xla_ops
from torch_bridge._bindings.arguments import Sizes
from torch_bridge._bindings.gradients import backward_of
from torch_bridge._edges import with_gradient
from torch_bridge._registry import FLOATS, Fix


def _bind(mode: str, fault: str, resize: Callable[..., Array]) -> None:
    example = with_gradient(lambda x: F.interpolate(x[None, None], scale_factor=1.7, mode=mode))
    fix = Fix(f"upsample_{mode}", fault, (*FLOATS, torch.uint8), example)
    scales = ["scales_h", "scales_w"]
    fix.lower(f"upsample_{mode}2d", static=scales)(resize)

    @fix.lower(f"upsample_{mode}2d_backward", static=scales)
    def backward(grad: Array, size: Sizes, input_shape: Sizes, *options: Any) -> Array:
        return backward_of(resize)(grad, jnp.zeros(input_shape, grad.dtype), size, *options)


_bind(
    "nearest",
    "picks other pixels; its gradient runs on the host",
    lambda x, size, *scales: xla_ops.resize_nearest(x, size, scales=scales),
)
_bind(
    "bilinear",
    "one NaN spoils the whole image; uint8 is rounded otherwise; its gradient runs on the host",
    lambda x, size, corners, *scales: xla_ops.resize_linear(
        x, size, align_corners=corners, scales=scales
    ),
)
