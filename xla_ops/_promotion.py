"""Which dtype an op returns, and which it computes in."""

from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike


def is_floating(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def is_complex(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.complexfloating)


def is_exact(dtype: DTypeLike) -> bool:
    """Whether `dtype` is bool or an integer."""
    return not jnp.issubdtype(dtype, jnp.inexact)


def widest_int() -> np.dtype:
    """The dtype of indices and counts: int64 as in torch, or int32 while JAX has x64 off."""
    return jnp.result_type(int)


def accumulator(dtype: DTypeLike) -> np.dtype:
    """The dtype that the CPU computes in: float32 for narrower floats, or else `dtype`."""
    dtype = np.dtype(dtype)
    return np.dtype(np.float32) if is_floating(dtype) and dtype.itemsize < 4 else dtype


def common_dtype(*operands: ArrayLike) -> np.dtype:
    """JAX's promotion, but NumPy scalars count as Python's and a float scalar implies float32."""
    arrays = [x for x in operands if not _is_scalar(x)]
    if not arrays:
        return jnp.result_type(*operands)
    dtype = jnp.result_type(*(x.item() if isinstance(x, np.generic) else x for x in operands))
    if is_exact(jnp.result_type(*arrays)) and not is_exact(dtype):
        return np.dtype(np.complex64 if is_complex(dtype) else np.float32)
    return dtype


def promote(*operands: ArrayLike) -> list[Array]:
    """The operands in their common dtype, for ops that only compare and select."""
    dtype = common_dtype(*operands)
    return [jnp.asarray(x, dtype) for x in operands]


def widen(*operands: ArrayLike, inexact: bool = False) -> tuple[list[Array], np.dtype]:
    """The operands in the dtype to compute in, and the dtype to round the result to.

    With `inexact`, integers give float32.
    """
    dtype = common_dtype(*operands)
    if inexact and is_exact(dtype):
        dtype = np.dtype(np.float32)
    return [jnp.asarray(x, accumulator(dtype)) for x in operands], dtype


def widen_for_total(x: ArrayLike, dtype: DTypeLike | None) -> tuple[Array, np.dtype]:
    """`widen` for sums and products: `x` is first cast to `dtype`, and integers total in int64."""
    x = jnp.asarray(x)
    if dtype is None:
        dtype = widest_int() if is_exact(x.dtype) else x.dtype
    return x.astype(dtype).astype(accumulator(dtype)), np.dtype(dtype)


def _is_scalar(x: ArrayLike) -> bool:
    if isinstance(x, Array):
        return x.ndim == 0 and jax.typeof(x).weak_type
    return isinstance(x, bool | int | float | complex | np.generic)


def numpy_with(dtype: DTypeLike) -> ModuleType:
    """`jax.numpy`, or NumPy where `dtype` has 64 bits and JAX's 64-bit types are off.

    NumPy's results become constants, which grow with the array.
    """
    return jnp if jax.dtypes.canonicalize_dtype(dtype) == np.dtype(dtype) else np
