"""Axis arguments, read as torch reads `dim`: a 0-d array has one axis, of length 1."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

Axes = int | Sequence[int] | None


def reduced_axes(x: Array, axis: Axes) -> tuple[int, ...]:
    """The axes to reduce, made non-negative. None means all."""
    if axis is None:
        return tuple(range(x.ndim))
    return normalize_axis_tuple(axis, max(x.ndim, 1))[: x.ndim]


def along(x: ArrayLike, axis: int) -> tuple[Array, int]:
    """`x` with at least one axis, and `axis` made non-negative."""
    x = jnp.atleast_1d(x)
    return x, normalize_axis_index(axis, x.ndim)


def positions(x: Array, axis: int) -> Array:
    """Each element's index along `axis`."""
    return lax.broadcasted_iota(np.int32 if x.shape[axis] < 2**31 else np.int64, x.shape, axis)


def reduced_shape(x: Array, axes: Sequence[int], keepdims: bool) -> tuple[int, ...]:
    if keepdims:
        return tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return tuple(size for axis, size in enumerate(x.shape) if axis not in axes)


def require_elements(name: str, x: Array, axes: Sequence[int]) -> None:
    if any(x.shape[axis] == 0 for axis in axes):
        raise ValueError(f"{name} has no value for an empty axis: shape {x.shape}, axes {axes}")
