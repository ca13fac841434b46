"""Reading aten's arguments, and the conditions that bindings share."""

from typing import Any

import numpy as np
import torch
from jax import Array

from torch_bridge._dispatch.dtypes import HALVES
from torch_bridge._graph.splice import is_on_xla

aten = torch.ops.aten
Dims = tuple[int, ...] | None
Sizes = tuple[int, ...]
DType = np.dtype | None


def axes(dim: Dims) -> Dims:
    """To aten, an empty list of dimensions means all of them."""
    return dim or None


def cast(x: Array, dtype: DType) -> Array:
    return x if dtype is None else x.astype(dtype)


def is_half(x: torch.Tensor, /) -> bool:
    return x.dtype in HALVES


def is_floating(x: torch.Tensor, /) -> bool:
    return x.is_floating_point()


def is_float16(x: torch.Tensor, /) -> bool:
    return x.dtype == torch.float16


def is_real(*values: Any) -> bool:
    return not any(v.is_complex() for v in values if isinstance(v, torch.Tensor))


def is_mixed(*operands: Any) -> bool:
    """Whether the operands are anything but XLA tensors of one dtype."""
    return not all(map(is_on_xla, operands)) or len({x.dtype for x in operands}) > 1


def is_complex(*values: Any) -> bool:
    return not is_real(*values)
