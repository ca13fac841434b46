"""torch's type promotion, for bindings. JAX's differs for 0-d arrays and for integers."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from torch_bridge import _dtypes
from xla_ops._promotion import accumulator, is_complex, is_exact, is_floating


def result_type(*operands: Array, inexact: bool = False) -> np.dtype:
    """`torch.result_type`. With `inexact`, integers give torch's default float."""
    dtype = _dtypes.to_torch(_by_priority(operands))
    if inexact and not (dtype.is_floating_point or dtype.is_complex):
        dtype = torch.get_default_dtype()
    return _dtypes.from_torch(dtype)


def promoted(fn: Callable[..., Any], *, inexact: bool = False) -> Callable[..., Any]:
    """`fn` with its array arguments cast to their common dtype."""

    def binding(*values: Any) -> Any:
        dtype = result_type(*(v for v in values if isinstance(v, Array)), inexact=inexact)
        return fn(*(v.astype(dtype) if isinstance(v, Array) else v for v in values))

    return binding


def widened(fn: Callable[..., Array], *, inexact: bool = False) -> Callable[..., Array]:
    """`promoted`, but 16-bit floats compute in float32, and numbers are not rounded to them."""

    def binding(*values: Array) -> Array:
        dtype = result_type(*(v for v in values if not is_scalar(v)), inexact=inexact)
        rounded = (v if is_scalar(v) else v.astype(dtype) for v in values)
        return fn(*(v.astype(accumulator(dtype)) for v in rounded)).astype(dtype)

    return binding


def scaling(fn: Callable[[Array, Array], Array], *, inexact: bool = False) -> Callable[..., Array]:
    """`promoted` for products and quotients, where a single `y` is not rounded to 16 bits."""

    def binding(x: Array, y: Array) -> Array:
        dtype = result_type(x, y, inexact=inexact)
        working = accumulator(dtype) if y.size == 1 else dtype
        return fn(x.astype(dtype).astype(working), y.astype(working)).astype(dtype)

    return binding


def is_scalar(x: Array) -> bool:
    """Whether `x` stands for a Python number."""
    return jax.typeof(x).weak_type


def _by_priority(operands: tuple[Array, ...]) -> np.dtype:
    """Tensors outrank 0-d tensors, which outrank numbers, unless those are of a higher kind."""
    tensors = [x.dtype for x in operands if x.ndim]
    zero_dim = [x.dtype for x in operands if not x.ndim and not is_scalar(x)]
    numbers = [_default_of_kind(x.dtype) for x in operands if is_scalar(x)]
    ranks = [functools.reduce(_promote, rank) for rank in (tensors, zero_dim, numbers) if rank]
    return functools.reduce(lambda low, high: _combine(high, low), reversed(ranks))


def _combine(high: np.dtype, low: np.dtype) -> np.dtype:
    if is_complex(low) and is_floating(high):
        return np.dtype(np.complex128 if high == np.float64 else np.complex64)
    return _promote(high, low) if _kind(low) > _kind(high) else high


def _kind(dtype: np.dtype) -> int:
    return 0 if dtype == jnp.bool_ else 1 if is_exact(dtype) else 2 if is_floating(dtype) else 3


def _default_of_kind(dtype: np.dtype) -> np.dtype:
    default = torch.get_default_dtype()
    if is_exact(dtype):
        return dtype
    return _dtypes.from_torch(default.to_complex() if is_complex(dtype) else default)


def _promote(a: np.dtype, b: np.dtype) -> np.dtype:
    return _dtypes.from_torch(torch.promote_types(_dtypes.to_torch(a), _dtypes.to_torch(b)))
