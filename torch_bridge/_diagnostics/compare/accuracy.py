"""How far a TPU's own arithmetic can be from the CPU's. No fix can change that."""

import sys

import torch

from torch_bridge._diagnostics.compare.agreement import DEFAULT_TOLERANCES, Tolerances
from torch_bridge._runtime import xla

# By JAX's table of accuracy, float32 `log` is off by up to 4,030 units in the last place on a v5e,
# and `exp`, `expm1` and `tanh` by less. An op such as `lgamma` adds up several.
_TPU_FUNCTION_ERROR = 8 * 4030 * torch.finfo(torch.float32).eps


def on_device(tolerances: Tolerances) -> Tolerances:
    """On a TPU the defaults among `tolerances` widen. It builds float64 from float32."""
    if not _on_tpu():
        return tolerances
    least = DEFAULT_TOLERANCES[torch.float32][1]
    widened = {
        dtype: (max(rtol, _TPU_FUNCTION_ERROR), max(atol, least))
        for dtype, (rtol, atol) in DEFAULT_TOLERANCES.items()
        if tolerances.get(dtype) == (rtol, atol)
    }
    return {**tolerances, **widened}


def product_error() -> float:
    """The relative error that the device adds to each term of a matrix product."""
    in_bfloat16 = _on_tpu() and xla.matmul_precision() == "default"
    return 2 * torch.finfo(torch.bfloat16).eps if in_bfloat16 else 0.0


def _on_tpu() -> bool:
    return "torch_xla" in sys.modules and xla.platform() == "tpu"
