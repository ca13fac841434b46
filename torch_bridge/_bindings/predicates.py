"""Tests for infinity and equality."""

import torch

import xla_ops
from torch_bridge._bindings.promotion import promoted
from torch_bridge._kernel import Kernel, spliced
from torch_bridge._registry import COMPLEX, REALS, Fix

Fix("isposinf", "runs on the host", REALS, torch.isposinf).lower()(xla_ops.isposinf)
Fix("isneginf", "takes an integer's lowest value for -inf", REALS, torch.isneginf).lower()(
    xla_ops.isneginf
)

Fix("isnan", "fails on bool and complex", (torch.bool, *COMPLEX), torch.isnan).lower(
    when=lambda x: x.dtype == torch.bool or x.is_complex()
)(xla_ops.isnan)
Fix("isinf", "fails on complex", COMPLEX, torch.isinf).lower(when=torch.is_complex)(xla_ops.isinf)

equal = Fix(
    "equal",
    "copies both tensors to the host",
    REALS,
    lambda x: (torch.equal(x, x), torch.equal(x[1:], x[1:].clone()), torch.equal(x[2], x[3])),
)
_equal_on_device = spliced(promoted(xla_ops.equal))


@equal.compose()
def _equal(stock: Kernel, x: torch.Tensor, y: torch.Tensor) -> bool:
    return x.shape == y.shape and bool(_equal_on_device(x, y).cpu())
