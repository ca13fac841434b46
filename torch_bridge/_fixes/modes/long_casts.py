"""Casts to and from int64 under XLA_USE_32BIT_LONG, which torch_xla cannot lower.

Stock gets by because `argmax` gives int32 there. Ours gives int64, as on the CPU.
"""

import functools
from typing import Any

import numpy as np
import torch
from jax import Array

from torch_bridge._dispatch.fix import Kernel
from torch_bridge._fixes.tensors.read_back import read_back
from torch_bridge._graph.plans import spliced
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import xla

aten = torch.ops.aten
_has_flag = functools.partial(xla.flag_is_set, "XLA_USE_32BIT_LONG")


@read_back.wrap(aten._to_copy.default, provided=_has_flag)
def _to_copy(
    stock: Kernel,
    self: torch.Tensor,
    dtype: torch.dtype | None,
    layout: Any,
    device: Any,
    *rest: Any,
) -> torch.Tensor:
    stays = device in (None, self.device)
    return stock(_cast(self, dtype) if stays else self, dtype, layout, device, *rest)


@read_back.wrap(aten.copy.default, provided=_has_flag)
def _copy(stock: Kernel, self: torch.Tensor, src: torch.Tensor, non_blocking: bool) -> torch.Tensor:
    return stock(self, _cast(src, self.dtype), non_blocking)


def _cast(x: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    is_needed = is_on_xla(x) and dtype not in (None, x.dtype) and torch.int64 in (x.dtype, dtype)
    return _astype(x, dtype) if is_needed else x


@spliced
def _astype(x: Array, dtype: np.dtype) -> Array:
    return x.astype(dtype)
