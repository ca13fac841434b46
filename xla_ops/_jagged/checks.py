"""Checking a jagged array's parts. What is on the device is checked by shape and dtype only."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from xla_ops._promotion import is_complex

Integers = ArrayLike | Sequence[int]
Vector = Array | np.ndarray


def checked_values(name: str, values: ArrayLike, *, real: bool = False, ndim: int = 1) -> Array:
    """`values` as an array of at least `ndim` dimensions."""
    array = jnp.asarray(values)
    if array.ndim < ndim:
        raise ValueError(f"{name} needs at least {ndim}-d input, got shape {array.shape}")
    if real and is_complex(array.dtype):
        raise TypeError(f"{name} takes real values, got {array.dtype}")
    if isinstance(values, np.ndarray) and values.dtype.kind in "iu":
        narrowed = values.dtype != array.dtype
        if narrowed and (values != values.astype(array.dtype)).any():
            raise OverflowError(
                f"{name} got {values.dtype} values that do not fit {array.dtype}; "
                "turn on 64-bit types with jax.config.update('jax_enable_x64', True)"
            )
    return array


def checked_layout(
    name: str, offsets: Integers, lengths: Integers | None, size: int | None
) -> tuple[Vector, Vector | None]:
    """`offsets` and `lengths` for `size` values, as NumPy arrays where they are on the host."""
    offsets = _integer_vector(name, "offsets", offsets)
    lengths = None if lengths is None else _integer_vector(name, "lengths", lengths)
    check_shapes(name, offsets.shape, None if lengths is None else lengths.shape)
    if isinstance(offsets, np.ndarray):
        check_offsets(name, offsets, size)
    if isinstance(lengths, np.ndarray):
        check_lengths(name, lengths, offsets if isinstance(offsets, np.ndarray) else None, size)
    return offsets, lengths


def check_shapes(name: str, offsets: Sequence[int], lengths: Sequence[int] | None) -> None:
    if len(offsets) != 1 or not offsets[0]:
        raise ValueError(
            f"{name} needs 1-d offsets with one entry more than there are rows, "
            f"got shape {tuple(offsets)}"
        )
    if lengths is not None and tuple(lengths) != (offsets[0] - 1,):
        raise ValueError(
            f"{name} needs one length for each of {offsets[0] - 1} rows, got shape {tuple(lengths)}"
        )


def check_offsets(name: str, offsets: np.ndarray, size: int | None) -> None:
    if (at := _first(offsets[1:] < offsets[:-1])) is not None:
        raise ValueError(
            f"{name} needs sorted offsets, but offsets[{at}] is {offsets[at]} "
            f"and offsets[{at + 1}] is {offsets[at + 1]}"
        )
    if offsets[0] < 0:
        raise ValueError(f"{name} got offsets out of range: the first is {offsets[0]}")
    if size is not None and int(offsets[-1]) > size:
        raise ValueError(
            f"{name} got offsets out of range: the last is {offsets[-1]}, with {size} values"
        )


def check_lengths(
    name: str, lengths: np.ndarray, offsets: np.ndarray | None, size: int | None
) -> None:
    if (at := _first(lengths < 0)) is not None:
        raise ValueError(f"{name} got a negative length: lengths[{at}] is {lengths[at]}")
    if offsets is None:
        return
    limit = np.iinfo(np.int64).max if size is None else size
    room = np.diff(offsets[:-1].astype(np.int64), append=limit)
    if (at := _first(lengths > room)) is not None:
        raise ValueError(
            f"{name} got lengths out of range: lengths[{at}] is {lengths[at]}, but only "
            f"{room[at]} values come before the next row or the end"
        )


def _integer_vector(name: str, role: str, integers: Any) -> Vector:
    on_device = any(isinstance(leaf, Array) for leaf in jax.tree.leaves(integers))
    vector = jnp.asarray(integers) if on_device else np.asarray(integers)
    if not on_device and not vector.size:
        return vector.astype(np.int64)  # NumPy takes an empty list for floats
    if not jnp.issubdtype(vector.dtype, jnp.integer):
        raise TypeError(f"{name} needs integer {role}, got {vector.dtype}")
    return vector


def _first(mask: np.ndarray) -> int | None:
    return int(mask.argmax()) if mask.any() else None
