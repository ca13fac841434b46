"""Convolutions: faults of the CPU plugin."""

from typing import Any

import torch
import torch.nn.functional as F

from torch_bridge import _runtime
from torch_bridge._bindings.arguments import is_float16
from torch_bridge._bindings.matmul import NARROW_SUM, in_float32, long_rows, sums_in_float16
from torch_bridge._kernel import Kernel
from torch_bridge._registry import Fix


def _convolutions(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    long_sums = F.conv1d(long_rows(x)[..., None], x.new_ones(256, 256, 1))
    return long_sums, F.conv1d(x[None], x[3, :4, None, None].expand(4, 1, 2), groups=4)


convolution = Fix(
    "convolution",
    f"{NARROW_SUM}, where a depthwise float64 one also spreads NaN to every channel",
    (torch.float16, torch.float64),
    _convolutions,
)
convolution.compose("convolution_backward", when=sums_in_float16)(in_float32)


def _mixes_channels(x: torch.Tensor, *arguments: Any) -> bool:
    """The CPU plugin makes a depthwise float64 filter dense with zeros, and 0 * NaN is NaN."""
    groups = arguments[-1]
    return x.dtype == torch.float64 and 1 < groups == x.shape[1] and _runtime.platform() == "cpu"


def _with_zero_channels(x: torch.Tensor, dim: int) -> torch.Tensor:
    return torch.stack([x, torch.zeros_like(x)], dim + 1).flatten(dim, dim + 1)


@convolution.compose(when=lambda *values: sums_in_float16(*values) or _mixes_channels(*values))
def _convolution(stock: Kernel, x: torch.Tensor, weight: torch.Tensor, *options: Any) -> Any:
    if is_float16(x):
        return in_float32(stock, x, weight, *options)
    # Groups of two channels stay apart.
    *_, transposed, _output_padding, _groups = options
    weight = _with_zero_channels(weight, 0 if transposed else 1)
    return stock(_with_zero_channels(x, 1), weight, *options)
