"""`torch.segment_reduce`."""

import functools
from typing import Any

import numpy as np
import torch
from jax import Array

from torch_bridge._dispatch.dtypes import FLOATS
from torch_bridge._dispatch.examples import with_gradient
from torch_bridge._dispatch.fix import Fix
from torch_bridge._graph.plans import spliced
from xla_ops.internal import (
    check_offsets,
    check_shapes,
    offsets_of,
    segment_reduce,
    segment_reduce_backward,
)

aten = torch.ops.aten
_ALIASES = {"amax": "max", "amin": "min"}
_Spec = tuple[int, torch.dtype] | None  # ndim and dtype


def _example(x: torch.Tensor) -> object:
    lengths = torch.tensor([1, 0, 3], device=x.device)
    return with_gradient(lambda data: torch.segment_reduce(data, "max", lengths=lengths))(x)


fix = Fix("segment_reduce", on_host=True, dtypes=FLOATS, example=_example)


# Not `lower`, whose check of the arguments knows nothing of how lengths must add up.
@fix.wrap(aten.segment_reduce.default)
def _segment_reduce(
    data: torch.Tensor,
    reduce: str,
    lengths: torch.Tensor | None,
    indices: torch.Tensor | None,
    offsets: torch.Tensor | None,
    axis: int,
    unsafe: bool,
    initial: float | None,
) -> torch.Tensor:
    if data.device.type != "xla":
        raise RuntimeError(
            f"segment_reduce got segments on the XLA device, but `data` is on {data.device}. "
            "Move it with `.to(torch_xla.device())`."
        )
    _check_signature(*map(_spec, (data, lengths, indices, offsets)), reduce, axis)
    segments, are_lengths = _chosen(lengths, offsets)
    _check_batches(data, segments)
    if not are_lengths:
        _check_offsets(segments, data.shape[axis])
    elif segments.is_cpu and not unsafe:
        _check_lengths(segments.numpy(), data.shape[axis])
    segments, reduce = segments.to(data.device), _ALIASES.get(reduce, reduce)
    return _reduce(data, segments, are_lengths, reduce, _float(initial))


@fix.wrap(aten._segment_reduce_backward.default)
def _segment_reduce_backward(
    grad: torch.Tensor,
    output: torch.Tensor,
    data: torch.Tensor,
    reduce: str,
    lengths: torch.Tensor | None,
    offsets: torch.Tensor | None,
    axis: int,
    initial: float | None,
) -> torch.Tensor:
    segments, are_lengths = _chosen(lengths, offsets)
    segments, reduce = segments.to(data.device), _ALIASES.get(reduce, reduce)
    return _gradient(grad, output, data, segments, are_lengths, reduce, _float(initial))


@functools.partial(spliced, static=["are_lengths"])
def _reduce(data: Array, segments: Array, are_lengths: bool, *options: Any) -> Array:
    offsets = offsets_of(segments) if are_lengths else segments
    return segment_reduce(data, offsets, *options)


@functools.partial(spliced, static=["are_lengths"])
def _gradient(
    grad: Array, output: Array, data: Array, segments: Array, are_lengths: bool, *options: Any
) -> Array:
    offsets = offsets_of(segments) if are_lengths else segments
    return segment_reduce_backward(grad, output, data, offsets, *options)


@functools.lru_cache(maxsize=1024)
def _check_signature(
    data: _Spec, lengths: _Spec, indices: _Spec, offsets: _Spec, reduce: str, axis: int
) -> None:
    """Raise what the CPU raises whatever the tensors hold.

    `check_on_cpu` would make up segments that reach beyond the data, which the CPU then reads.
    """
    stand_in, *segments = (
        spec and torch.zeros([1] * spec[0], dtype=spec[1], device="cpu")
        for spec in (data, lengths, indices, offsets)
    )
    options = dict(zip(("lengths", "indices", "offsets"), segments, strict=True))
    aten.segment_reduce(stand_in, reduce, **options, axis=axis, unsafe=True)


def _check_batches(data: torch.Tensor, segments: torch.Tensor) -> None:
    batches = segments.shape[:-1]
    if data.shape[: len(batches)] != batches:
        raise RuntimeError(
            f"segment_reduce needs segments for each batch of data of shape {tuple(data.shape)}, "
            f"got shape {tuple(segments.shape)}"
        )


def _check_offsets(offsets: torch.Tensor, size: int) -> None:
    check_shapes("segment_reduce", offsets.shape[-1:], None)
    if offsets.is_cpu:
        for vector in offsets.reshape(-1, offsets.shape[-1]).numpy():
            check_offsets("segment_reduce", vector, size)


def _check_lengths(lengths: np.ndarray, size: int) -> None:
    if (lengths < 0).any():
        raise RuntimeError(f"segment_reduce got a negative length, {lengths.min()}")
    totals = lengths.sum(-1)
    if (totals != size).any():
        raise RuntimeError(f"segment_reduce needs lengths that add up to {size}, got {totals}")


def _chosen(
    lengths: torch.Tensor | None, offsets: torch.Tensor | None
) -> tuple[torch.Tensor, bool]:
    """The segments, and whether they are lengths. As on the CPU, offsets win over lengths."""
    segments = lengths if offsets is None else offsets
    assert segments is not None
    return segments, offsets is None


def _spec(tensor: torch.Tensor | None) -> _Spec:
    return None if tensor is None else (tensor.ndim, tensor.dtype)


def _float(number: float | None) -> float | None:
    return None if number is None else float(number)
