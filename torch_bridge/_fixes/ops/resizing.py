"""Resizing and sampling images."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import torch
import torch.nn.functional as F
from jax import Array

import xla_ops
from torch_bridge._dispatch.dtypes import FLOATS, HALVES, WIDE_FLOATS
from torch_bridge._dispatch.examples import with_gradient
from torch_bridge._dispatch.fix import Fix, Kernel, host_op
from torch_bridge._dispatch.schema import names_of
from torch_bridge._fixes.arguments import Sizes, aten, is_floating
from torch_bridge._graph.plans import spliced
from torch_bridge._graph.splice import is_downcasting
from torch_bridge._runtime.dispatcher import OpOverload
from xla_ops.internal import Step, resize, resize_backward

_DTYPES = (*FLOATS, torch.uint8)
_LINE, _PLANE, _VOLUME = ["scales"], ["scales_h", "scales_w"], ["scales_d", "scales_h", "scales_w"]
Scale = float | None


def _interpolating(mode: str, *ranks: int, **options: Any) -> Callable[[torch.Tensor], Any]:
    def example(x: torch.Tensor) -> list[Any]:
        fn = with_gradient(lambda x: F.interpolate(x, scale_factor=1.7, mode=mode, **options))
        return [fn(x[(None,) * rank]) for rank in ranks]

    return example


nearest = Fix(
    "upsample_nearest",
    "picks other pixels",
    on_host=True,
    dtypes=_DTYPES,
    example=_interpolating("nearest", 1, 2, 3),
)


@nearest.lower(aten.upsample_nearest1d.default, static=_LINE)
@nearest.lower(aten.upsample_nearest2d.default, static=_PLANE)
@nearest.lower(aten.upsample_nearest3d.default, static=_VOLUME)
def _upsample_nearest(self: Array, output_size: Sizes, *scales: Scale) -> Array:
    return xla_ops.resize_nearest(self, output_size, scales=scales)


@nearest.lower(aten.upsample_nearest1d_backward.default, static=_LINE)
@nearest.lower(aten.upsample_nearest2d_backward.default, static=_PLANE)
@nearest.lower(aten.upsample_nearest3d_backward.default, static=_VOLUME)
def _upsample_nearest_backward(
    grad_output: Array, _output_size: Sizes, input_size: Sizes, *scales: Scale
) -> Array:
    return resize_backward(grad_output, input_size, "nearest", False, scales)


exact = host_op(
    "upsample_nearest_exact", dtypes=_DTYPES, example=_interpolating("nearest-exact", 1, 2, 3)
)


@exact.lower(aten._upsample_nearest_exact1d.default, static=_LINE)
@exact.lower(aten._upsample_nearest_exact2d.default, static=_PLANE)
@exact.lower(aten._upsample_nearest_exact3d.default, static=_VOLUME)
def _upsample_nearest_exact(self: Array, output_size: Sizes, *scales: Scale) -> Array:
    return resize(self, output_size, "nearest-exact", False, scales)


@exact.lower(aten._upsample_nearest_exact1d_backward.default, static=_LINE)
@exact.lower(aten._upsample_nearest_exact2d_backward.default, static=_PLANE)
@exact.lower(aten._upsample_nearest_exact3d_backward.default, static=_VOLUME)
def _upsample_nearest_exact_backward(
    grad_output: Array, _output_size: Sizes, input_size: Sizes, *scales: Scale
) -> Array:
    return resize_backward(grad_output, input_size, "nearest-exact", False, scales)


bilinear = Fix(
    "upsample_bilinear",
    "one NaN spoils the whole image; uint8 is rounded otherwise",
    on_host=True,
    dtypes=_DTYPES,
    example=_interpolating("bilinear", 2),
)
linear = host_op("upsample_linear", dtypes=FLOATS, example=_interpolating("linear", 1))
trilinear = host_op("upsample_trilinear", dtypes=FLOATS, example=_interpolating("trilinear", 3))


@linear.lower(aten.upsample_linear1d.default, static=_LINE)
@bilinear.lower(aten.upsample_bilinear2d.default, static=_PLANE)
@trilinear.lower(aten.upsample_trilinear3d.default, static=_VOLUME)
def _upsample_linear(self: Array, output_size: Sizes, align_corners: bool, *scales: Scale) -> Array:
    return xla_ops.resize_linear(self, output_size, align_corners=align_corners, scales=scales)


@linear.lower(aten.upsample_linear1d_backward.default, static=_LINE)
@bilinear.lower(aten.upsample_bilinear2d_backward.default, static=_PLANE)
@trilinear.lower(aten.upsample_trilinear3d_backward.default, static=_VOLUME)
def _upsample_linear_backward(
    grad_output: Array, _output_size: Sizes, input_size: Sizes, align_corners: bool, *scales: Scale
) -> Array:
    return resize_backward(grad_output, input_size, "linear", align_corners, scales)


bicubic = host_op("upsample_bicubic", dtypes=FLOATS, example=_interpolating("bicubic", 2))


@bicubic.lower(aten.upsample_bicubic2d.default, static=_PLANE, when=is_floating)
def _upsample_bicubic2d(
    self: Array, output_size: Sizes, align_corners: bool, *scales: Scale
) -> Array:
    return xla_ops.resize_cubic(self, output_size, align_corners=align_corners, scales=scales)


@bicubic.lower(aten.upsample_bicubic2d_backward.default, static=_PLANE)
def _upsample_bicubic2d_backward(
    grad_output: Array, _output_size: Sizes, input_size: Sizes, align_corners: bool, *scales: Scale
) -> Array:
    return resize_backward(grad_output, input_size, "cubic", align_corners, scales)


antialias = host_op(
    "antialias",
    dtypes=WIDE_FLOATS,
    example=lambda x: [
        _interpolating(mode, 2, antialias=True)(x[2:]) for mode in ("bilinear", "bicubic")
    ],
)


@antialias.lower(aten._upsample_bilinear2d_aa.default, static=_PLANE, when=is_floating)
def _upsample_bilinear2d_aa(
    self: Array, output_size: Sizes, align_corners: bool, *scales: Scale
) -> Array:
    return resize(self, output_size, "linear-aa", align_corners, scales)


@antialias.lower(aten._upsample_bilinear2d_aa_backward.default, static=_PLANE)
def _upsample_bilinear2d_aa_backward(
    grad_output: Array, _output_size: Sizes, input_size: Sizes, align_corners: bool, *scales: Scale
) -> Array:
    return resize_backward(grad_output, input_size, "linear-aa", align_corners, scales)


@antialias.lower(aten._upsample_bicubic2d_aa.default, static=_PLANE, when=is_floating)
def _upsample_bicubic2d_aa(
    self: Array, output_size: Sizes, align_corners: bool, *scales: Scale
) -> Array:
    return resize(self, output_size, "cubic-aa", align_corners, scales)


@antialias.lower(aten._upsample_bicubic2d_aa_backward.default, static=_PLANE)
def _upsample_bicubic2d_aa_backward(
    grad_output: Array, _output_size: Sizes, input_size: Sizes, align_corners: bool, *scales: Scale
) -> Array:
    return resize_backward(grad_output, input_size, "cubic-aa", align_corners, scales)


def _with_traced_scales(op: OpOverload, stock: Kernel, x: torch.Tensor, /, *values: Any) -> Any:
    """Many scales give one size, so one that is drawn at random must not be part of the graph."""
    rank, is_backward = _rank_of(op), "backward" in op.__name__
    size, scales = values[0], values[-rank:]
    shape = values[1] if is_backward else list(x.shape)
    is_served = x.dtype == torch.float32 or (x.dtype in HALVES and "_aa" not in op.__name__)
    fits = len(shape) == x.ndim == rank + 2 == len(size) + 2 and x.numel()
    if not (is_served and fits and all(type(scale) is float and scale > 0 for scale in scales)):
        return stock(x, *values)
    lines = [(new, old * scale) for new, old, scale in zip(size, shape[2:], scales, strict=True)]
    is_whole = all(new == exact for new, exact in lines)
    if is_whole or not all(1 <= new <= exact for new, exact in lines) or is_downcasting():
        return stock(x, *values)
    align_corners = "nearest" not in op.__name__ and values[-rank - 1]
    options = _RESIZING_MODES[op], is_backward, shape if is_backward else size, align_corners
    return _resized(x, *options, *(1 / scale for scale in scales))


@functools.cache
def _rank_of(op: OpOverload) -> int:
    return sum(name.startswith("scales") for name in names_of(op))


@functools.partial(spliced, static=["is_backward", "align_corners"])
def _resized(
    x: Array, mode: Any, is_backward: bool, size: Sizes, align_corners: bool, *steps: Array
) -> Array:
    fn = resize_backward if is_backward else resize
    return fn(x, size, mode, align_corners, [Step(step) for step in steps])


_RESIZING_MODES = {
    **dict.fromkeys(nearest.ops, "nearest"),
    **dict.fromkeys(exact.ops, "nearest-exact"),
    **dict.fromkeys((*linear.ops, *bilinear.ops, *trilinear.ops), "linear"),
    **dict.fromkeys(bicubic.ops, "cubic"),
    **{op: "cubic-aa" if "cubic" in op.__name__ else "linear-aa" for op in antialias.ops},
}
for _fix in (nearest, exact, linear, bilinear, trilinear, bicubic, antialias):
    _fix.wrap(*_fix.ops)(_with_traced_scales)


def _sampled(x: torch.Tensor) -> torch.Tensor:
    grid = x[3].detach().view(1, 1, 3, 2) / 7
    return F.grid_sample(x[None, None, 2:], grid, align_corners=False)


grid_sample = host_op("grid_sample", dtypes=WIDE_FLOATS, example=with_gradient(_sampled))
# By the numbers that aten gives them.
_MODES: Any = ("bilinear", "nearest", "bicubic")
_PADDINGS: Any = ("zeros", "border", "reflection")


@grid_sample.lower(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def _grid_sampler(
    input: Array, grid: Array, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Array:
    mode, padding = _MODES[interpolation_mode], _PADDINGS[padding_mode]
    return xla_ops.grid_sample(
        input, grid, mode=mode, padding_mode=padding, align_corners=align_corners
    )


@grid_sample.lower(aten.grid_sampler_2d_backward.default, aten.grid_sampler_3d_backward.default)
def _grid_sampler_backward(
    grad_output: Array, input: Array, grid: Array, *rest: Any
) -> tuple[Array, Array]:
    *options, _output_mask = rest
    result, pullback = jax.vjp(lambda *arrays: _grid_sampler(*arrays, *options), input, grid)
    return pullback(grad_output.astype(result.dtype))
