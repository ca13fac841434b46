"""torchvision's ops for object detection, which torch_xla runs on the host."""

import functools
import os
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

import xla_ops
from torch_bridge._dispatch.dtypes import FLOATS, WIDE_FLOATS
from torch_bridge._dispatch.examples import with_gradient
from torch_bridge._dispatch.fix import Kernel, host_op
from torch_bridge._dispatch.libraries import Library
from torch_bridge._dispatch.rules import installed
from torch_bridge._fixes.tensors.callers import is_in_tracer
from torch_bridge._graph.plans import spliced
from torch_bridge._graph.splice import is_downcasting, is_on_xla
from torch_bridge._runtime import xla
from torch_bridge._runtime.dispatcher import dispatch_key, key_named
from xla_ops.internal import detection

TORCHVISION = Library("torchvision", ">=0.24,<0.25")
vision_fix = functools.partial(host_op, library=TORCHVISION, dtypes=WIDE_FLOATS)
_AUTOCAST = "AutocastXLA"


def _pooling(name: str, x: torch.Tensor, **options: Any) -> object:
    from torchvision import ops

    boxes = x.new_tensor([[0, 0, 0, 4, 3], [0, 3, 2, 9, 3]])
    return with_gradient(lambda x: getattr(ops, name)(x[None, None], boxes, 2, **options))(x)


def _are_floats(*tensors: torch.Tensor) -> bool:
    return all(tensor.dtype in FLOATS for tensor in tensors)


def _can_pool(images: torch.Tensor, rois: torch.Tensor, /) -> bool:
    """XLA_USE_BF16 would round the scale. What does not fit goes to the host, for its error."""
    fits = images.ndim == 4 and rois.shape[1:] == (5,)
    return fits and _are_floats(images, rois) and not is_downcasting()


roi_align = vision_fix("roi_align", example=functools.partial(_pooling, "roi_align"))


@roi_align.lower("torchvision::roi_align", when=_can_pool)
def _roi_align(
    input: Array,
    rois: Array,
    spatial_scale: Array,
    pooled_height: int,
    pooled_width: int,
    sampling_ratio: int,
    aligned: bool,
) -> Array:
    return xla_ops.roi_align(
        input,
        rois,
        (pooled_height, pooled_width),
        spatial_scale=spatial_scale,
        sampling_ratio=sampling_ratio,
        aligned=aligned,
    )


@roi_align.lower("torchvision::_roi_align_backward", when=_can_pool)
def _roi_align_backward(grad: Array, rois: Array, spatial_scale: Array, *sizes: Any) -> Array:
    bins, shape, (sampling_ratio, aligned) = sizes[:2], sizes[2:6], sizes[6:]
    options = detection.Options(shape, bins, sampling_ratio, aligned)
    return detection.roi_align_backward(grad, rois, spatial_scale, options)


@roi_align.wrap("torchvision::roi_align", key=_AUTOCAST)
def _roi_align_in_float32(stock: Kernel, input: torch.Tensor, *rest: Any) -> torch.Tensor:
    return _in_float32(stock, input, *rest).to(input.dtype)


def _in_float32(stock: Kernel, *values: Any) -> torch.Tensor:
    """The casts that torchvision makes under the CPU's autocast."""
    with dispatch_key(key_named(_AUTOCAST), on=False):
        return stock(*[v.float() if _is_narrow(v) else v for v in values])


def _is_narrow(value: Any) -> bool:
    return is_on_xla(value) and value.is_floating_point() and value.itemsize < 4


roi_pool = vision_fix("roi_pool", example=functools.partial(_pooling, "roi_pool"))


@roi_pool.lower("torchvision::roi_pool", when=_can_pool)
def _roi_pool(input: Array, rois: Array, spatial_scale: Array, *bins: int) -> tuple[Array, Array]:
    return detection.roi_pool(input, rois, spatial_scale, bins)


@roi_pool.lower("torchvision::_roi_pool_backward", when=_can_pool)
def _roi_pool_backward(grad: Array, rois: Array, argmax: Array, *options: Any) -> Array:
    return detection.roi_pool_backward(grad, rois, argmax, options[-4:])


def _deforming(x: torch.Tensor) -> object:
    from torchvision import ops

    def convolve(x: torch.Tensor) -> torch.Tensor:
        offset, mask = x.view(1, 2, 2, 3), x[1].view(1, 1, 2, 3)
        return ops.deform_conv2d(offset, offset, x[:, 3:5, None, None], mask=mask)

    return with_gradient(convolve)(x[2:].clamp(-6, 6) / 4)


deform_conv2d = vision_fix("deform_conv2d", example=_deforming)


def _geometry(options: Any) -> detection.Geometry:
    return detection.Geometry(options[0:2], options[2:4], options[4:6], *options[6:8])


def _can_convolve(*values: Any) -> bool:
    """What does not fit goes to the host, for its error."""
    x, weight, offset, mask, bias, *options, use_mask = values
    stride, padding, dilation, groups, offset_groups = _geometry(options)
    if not (x.ndim == weight.ndim == 4 and _are_floats(x, weight, offset, mask, bias)):
        return False
    if min(*stride, *dilation, groups, offset_groups, *x.shape[1:], *weight.shape) < 1:
        return False
    axes = zip(x.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
    sizes = [(n + 2 * pad - gap * (k - 1) - 1) // step + 1 for n, k, step, pad, gap in axes]
    taps = offset_groups * weight.shape[2] * weight.shape[3]
    return (
        min(padding) >= 0
        and min(sizes) > 0
        and x.shape[1] == weight.shape[1] * groups
        and len(weight) % groups == x.shape[1] % offset_groups == 0
        and bias.shape == (len(weight),)
        and offset.shape == (len(x), 2 * taps, *sizes)
        and (not use_mask or mask.shape == (len(x), taps, *sizes))
    )


@deform_conv2d.lower("torchvision::deform_conv2d", when=_can_convolve)
def _deform_conv2d(
    input: Array, weight: Array, offset: Array, mask: Array, bias: Array, *options: Any
) -> Array:
    used = mask if options[-1] else None
    return detection.deform_conv2d(input, weight, offset, used, bias, _geometry(options))


@deform_conv2d.lower(
    "torchvision::_deform_conv2d_backward", when=lambda *values: _can_convolve(*values[1:])
)
def _deform_conv2d_backward(grad: Array, *values: Any) -> tuple[Array, ...]:
    operands, options = values[:5], values[5:]
    x, weight, offset, mask, _ = operands
    if not len(x):
        return tuple(map(jnp.zeros_like, operands))
    used = mask if options[-1] else None
    found = detection.deform_conv2d_backward(grad, x, weight, offset, used, _geometry(options))
    return tuple(
        jnp.zeros_like(operand) if gradient is None else gradient.astype(operand.dtype)
        for gradient, operand in zip(found, operands, strict=True)
    )


def _suppressing(x: torch.Tensor) -> torch.Tensor:
    from torchvision import ops

    return ops.nms(torch.cat([x[:, 4:] * 0, x[:, 4:].abs() + 1], 1), x[:, 1], 0.3)


nms = vision_fix("nms", example=_suppressing)
_survivors = spliced(detection.survivors)


@nms.wrap("torchvision::nms")
def _nms(
    stock: Kernel, dets: torch.Tensor, scores: torch.Tensor, iou_threshold: float
) -> torch.Tensor:
    if not _can_suppress(dets, scores) or _is_left_to_stock():
        return stock(dets, scores, iou_threshold)
    if not len(dets):
        return dets.new_empty(0, dtype=torch.int64)
    working = np.float64 if dets.dtype == torch.float64 else np.float32
    padded = _survivors(dets, scores, detection.rounded_down(iou_threshold, working))
    # Cut on the device, the result would need a program for each count.
    (on_host,) = xla.to_host([padded])
    return xla.upload(on_host[on_host >= 0], dets.device)


def _can_suppress(dets: torch.Tensor, scores: torch.Tensor) -> bool:
    if not (is_on_xla(dets) and is_on_xla(scores) and _are_floats(dets, scores)):
        return False
    if not all(type(size) is int for size in (*dets.shape, *scores.shape)):
        return False
    if torch.float64 in (dets.dtype, scores.dtype) and xla.platform() == "tpu":
        return False
    is_refused = dets.dtype != scores.dtype or dets.dtype not in WIDE_FLOATS
    fits = scores.ndim == 1 and dets.shape == (len(scores), 4)
    return fits and not (is_refused and installed.get("nms"))


def _is_left_to_stock() -> bool:
    """torch_xla's own `nms` is asked for, or ours would be wrong.

    XLA_USE_BF16 would round the threshold, and a tracer would take the result for a constant.
    """
    is_asked_for = "nms" in os.environ.get("XLA_EXPERIMENTAL", "").split(":")
    return is_asked_for or is_downcasting() or is_in_tracer()


nms.wrap("torchvision::nms", key=_AUTOCAST)(_in_float32)
