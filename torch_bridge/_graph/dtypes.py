"""The same dtype in torch, in JAX and in XLA."""

import jax.numpy as jnp
import numpy as np
import torch

_NAME_IN_XLA = {
    "bool": "pred",
    **{f"int{bits}": f"s{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"u{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"f{bits}" for bits in (16, 32, 64)},
    "bfloat16": "bf16",
    "float8_e4m3fn": "f8e4m3fn",
    "float8_e5m2": "f8e5m2",
    "complex64": "c64",
    "complex128": "c128",
}
_FROM_XLA = {xla: jnp.dtype(name) for name, xla in _NAME_IN_XLA.items()}
_FROM_TORCH = {getattr(torch, name): jnp.dtype(name) for name in _NAME_IN_XLA}
_TO_TORCH = {dtype: torch_dtype for torch_dtype, dtype in _FROM_TORCH.items()}


def from_xla(element_type: str) -> np.dtype:
    return _FROM_XLA[element_type]


def from_torch(dtype: torch.dtype) -> np.dtype:
    if dtype not in _FROM_TORCH:
        raise TypeError(f"torch_xla has no {dtype}; it has {', '.join(_NAME_IN_XLA)}")
    return _FROM_TORCH[dtype]


def to_torch(dtype: np.dtype) -> torch.dtype:
    if dtype not in _TO_TORCH:
        raise TypeError(f"torch_xla has no {dtype}; it has {', '.join(_NAME_IN_XLA)}")
    return _TO_TORCH[dtype]
