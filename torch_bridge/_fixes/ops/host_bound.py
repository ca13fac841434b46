"""Which calls a fix takes over from the host, where its rule is not checked by the CPU.

The others stay with torch_xla. It runs them on the host, which gives the CPU's errors too.
"""

import torch

from torch_bridge._dispatch.dtypes import FLOATS, HALVES
from torch_bridge._dispatch.fix import Fix
from torch_bridge._dispatch.rules import installed
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import xla


def is_plain(x: torch.Tensor) -> bool:
    """Whether `x` is on the device, has elements, and has no size that depends on the data."""
    return is_on_xla(x) and all(type(size) is int and size for size in x.shape)


def holds_floats(x: torch.Tensor) -> bool:
    """Whether `x` is plain, and of a float type that the device does not merely emulate."""
    is_emulated = x.dtype == torch.float64 and xla.platform() == "tpu"
    return is_plain(x) and x.dtype in FLOATS and not is_emulated


def is_refused_half(fix: Fix, x: torch.Tensor) -> bool:
    """For an op that the CPU lacks in 16 bits. Autocast makes those, so only `strict` refuses."""
    return x.dtype in HALVES and bool(installed.get(fix.name))
