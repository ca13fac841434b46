"""Convolutions: faults of the CPU plugin."""

from typing import Any

import torch
import torch.nn.functional as F

from torch_bridge._bindings.arguments import aten, is_float16
from torch_bridge._bindings.matmul import NARROW_SUM, in_float32, long_rows, sums_in_float16
from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._graph import runtime


def _example(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    long_sums = F.conv1d(long_rows(x)[..., None], x.new_ones(256, 256, 1))
    return long_sums, F.conv1d(x[None], x[3, :4, None, None].expand(4, 1, 2), groups=4)


convolution = Fix(
    "convolution",
    f"{NARROW_SUM}, where a depthwise float64 one also spreads NaN to every channel",
    dtypes=(torch.float16, torch.float64),
    example=_example,
)
convolution.compose(aten.convolution_backward.default, when=sums_in_float16)(in_float32)


def _is_narrow_or_mixes_channels(input: torch.Tensor, groups: int) -> bool:
    """The CPU plugin makes a depthwise float64 filter dense with zeros, and 0 * NaN is NaN."""
    depthwise = input.dtype == torch.float64 and 1 < groups == input.shape[1]
    return sums_in_float16(input) or (depthwise and runtime.platform() == "cpu")


@convolution.compose(aten.convolution.default, when=_is_narrow_or_mixes_channels)
def _convolution(
    stock: Kernel,
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    *rest: Any,
) -> torch.Tensor:
    options = bias, stride, padding, dilation, transposed, *rest
    if is_float16(input):
        return in_float32(stock, input, weight, *options)
    # Groups of two channels stay apart.
    weight = _with_zero_channels(weight, 0 if transposed else 1)
    return stock(_with_zero_channels(input, 1), weight, *options)


def _with_zero_channels(x: torch.Tensor, dim: int) -> torch.Tensor:
    return torch.stack([x, torch.zeros_like(x)], dim + 1).flatten(dim, dim + 1)
