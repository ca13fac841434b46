"""Casts to and from int64 under XLA_USE_32BIT_LONG, which torch_xla cannot lower.

Stock gets by because `argmax` gives int32 there. Ours gives int64, as on the CPU.
"""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from jax import Array

from torch_bridge._dispatch.fix import Kernel
from torch_bridge._dispatch.installation import override
from torch_bridge._dispatch.kernels import kernel_at
from torch_bridge._fixes.tensors.read_back import read_back
from torch_bridge._graph.plans import spliced
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import xla
from torch_bridge._runtime.dispatcher import OpOverload, never_compile

aten = torch.ops.aten
_XLA = torch.DispatchKeySet(torch.DispatchKey.XLA)


# On top of that guard's own kernels for copying, and at no cost to a program without the flag.
@read_back.patch("XLA_USE_32BIT_LONG")
def _cast_longs() -> Iterator[None]:
    kernels: dict[OpOverload, Kernel] = {aten._to_copy.default: _to_copy, aten.copy.default: _copy}
    with override(
        (op, "XLA", functools.partial(kernel, kernel_at(op, "XLA"), _XLA))
        for op, kernel in kernels.items()
        if xla.flag_is_set("XLA_USE_32BIT_LONG")
    ):
        yield


def _to_copy(stock: Kernel, keys: Any, self: torch.Tensor, **options: Any) -> torch.Tensor:
    stays = options.get("device") in (None, self.device)
    return stock(keys, _cast(self, options.get("dtype")) if stays else self, **options)


def _copy(stock: Kernel, keys: Any, self: torch.Tensor, src: torch.Tensor, *rest: Any) -> Any:
    return stock(keys, self, _cast(src, self.dtype), *rest)


never_compile(_to_copy)
never_compile(_copy)


def _cast(x: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    is_needed = is_on_xla(x) and dtype not in (None, x.dtype) and torch.int64 in (x.dtype, dtype)
    return _astype(x, dtype) if is_needed else x


@spliced
def _astype(x: Array, dtype: np.dtype) -> Array:
    return x.astype(dtype)
