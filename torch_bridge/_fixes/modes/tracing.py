"""What fails only under `torch.jit.trace`."""

import warnings
from typing import Any

import torch
import torch.nn.functional as F

from torch_bridge._dispatch.blame import passing_on
from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._fixes.arguments import aten
from torch_bridge._graph.splice import is_on_xla


def _example(x: torch.Tensor) -> torch.Tensor:
    first, second = x[2:].view(2, 1, 1, 6)
    with warnings.catch_warnings(action="ignore"):
        traced = torch.jit.trace(lambda x: F.conv1d(x, x), first, check_trace=False)
    return traced(second)


jit_trace = Fix(
    "jit_trace",
    "`torch.jit.trace` takes the result of a convolution for a constant",
    dtypes=(torch.float32,),
    example=_example,
)


@jit_trace.wrap(aten.convolution.default, key="Tracer")
def _convolution(stock: Kernel, input: torch.Tensor, *others: Any) -> torch.Tensor:
    """torch records only the `_convolution` inside, which on the device sees other tensors."""
    if not is_on_xla(input):
        return stock(input, *others)
    # The options that follow are cuDNN's, at their defaults.
    return passing_on(aten._convolution.default)(input, *others, False, False, True, True)
