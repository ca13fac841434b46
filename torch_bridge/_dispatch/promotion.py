"""torch's type promotion, for bindings. JAX's differs for 0-d arrays and for integers."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from jax import Array

from torch_bridge._graph import dtypes
from torch_bridge._runtime.dispatcher import promoted_dtype
from xla_ops.internal import accumulator


def result_type(*operands: Array, inexact: bool = False) -> np.dtype:
    """`torch.result_type`. With `inexact`, integers give torch's default float."""
    dtype = promoted_dtype(*map(_stand_in, operands), inexact=inexact)
    return dtypes.from_torch(torch.complex64 if dtype == torch.complex32 else dtype)


def promoted(fn: Callable[..., Any], *, inexact: bool = False) -> Callable[..., Any]:
    """`fn` with its array arguments cast to their common dtype."""

    @functools.wraps(fn)
    def binding(*values: Any) -> Any:
        dtype = result_type(*(v for v in values if isinstance(v, Array)), inexact=inexact)
        return fn(*(v.astype(dtype) if isinstance(v, Array) else v for v in values))

    return binding


def widened(fn: Callable[..., Array], *, inexact: bool = False) -> Callable[..., Array]:
    """`promoted`, but 16-bit floats compute in float32, and numbers are not rounded to them."""

    @functools.wraps(fn)
    def binding(*values: Any) -> Array:
        tensors = (v for v in values if isinstance(v, Array) and not is_scalar(v))
        dtype = result_type(*tensors, inexact=inexact)

        def widen(x: Array) -> Array:
            return (x if is_scalar(x) else x.astype(dtype)).astype(accumulator(dtype))

        return fn(*(widen(v) if isinstance(v, Array) else v for v in values)).astype(dtype)

    return binding


def scaling(fn: Callable[[Array, Array], Array], *, inexact: bool = False) -> Callable[..., Array]:
    """`promoted` for products and quotients, where a single `y` is not rounded to 16 bits."""

    @functools.wraps(fn)
    def binding(x: Array, y: Array) -> Array:
        dtype = result_type(x, y, inexact=inexact)
        working = accumulator(dtype) if y.size == 1 else dtype
        return fn(x.astype(dtype).astype(working), y.astype(working)).astype(dtype)

    return binding


def is_scalar(x: Array) -> bool:
    """Whether `x` stands for a Python number."""
    return jax.typeof(x).weak_type


def _stand_in(x: Array) -> torch.Tensor | complex:
    if is_scalar(x):
        return np.zeros((), x.dtype).astype(accumulator(x.dtype)).item()
    return torch.empty((1,) * x.ndim, dtype=dtypes.to_torch(x.dtype), device="meta")
