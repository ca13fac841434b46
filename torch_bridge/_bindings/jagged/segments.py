"""`torch.segment_reduce`."""

import functools
from typing import Any

import numpy as np
import torch
from jax import Array

from torch_bridge._cpu_check import check_on_cpu
from torch_bridge._edges import with_gradient
from torch_bridge._kernel import spliced
from torch_bridge._registry import FLOATS, Binding, Fix
from xla_ops import _segments
from xla_ops._jagged_checks import check_offsets

aten = torch.ops.aten
_Spec = tuple[torch.Size, torch.dtype] | None


def _example(x: torch.Tensor) -> object:
    lengths = torch.tensor([1, 0, 3], device=x.device)
    return with_gradient(lambda data: torch.segment_reduce(data, "max", lengths=lengths))(x)


def _forward(
    data: torch.Tensor,
    reduce: str,
    *,
    lengths: torch.Tensor | None = None,
    indices: torch.Tensor | None = None,
    offsets: torch.Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> torch.Tensor:
    if not data.is_xla:
        raise RuntimeError(
            f"segment_reduce got segments on the XLA device, but `data` is on {data.device}. "
            "Move it with `.to(torch_xla.device())`."
        )
    _check_signature(*map(_spec, (data, lengths, indices, offsets)), reduce, axis)
    if offsets is not None and offsets.is_cpu:
        for vector in offsets.reshape(-1, offsets.shape[-1]).numpy():
            check_offsets("segment_reduce", vector, data.shape[axis])
    elif offsets is None and lengths is not None and lengths.is_cpu and not unsafe:
        _check_lengths(lengths.numpy(), data.shape[axis])
    return _reduce(data, *_segments_beside(data, lengths, offsets), reduce, _float(initial))


def _backward(
    grad: torch.Tensor,
    output: torch.Tensor,
    data: torch.Tensor,
    reduce: str,
    *,
    lengths: torch.Tensor | None = None,
    offsets: torch.Tensor | None = None,
    axis: int = 0,
    initial: float | None = None,
) -> torch.Tensor:
    segments = _segments_beside(data, lengths, offsets)
    return _gradient(grad, output, data, *segments, reduce, _float(initial))


@spliced
def _reduce(data: Array, segments: Array, are_lengths: bool, *options: Any) -> Array:
    offsets = _segments.offsets_of(segments) if are_lengths else segments
    return _segments.segment_reduce(data, offsets, *options)


@spliced
def _gradient(
    grad: Array, output: Array, data: Array, segments: Array, are_lengths: bool, *options: Any
) -> Array:
    offsets = _segments.offsets_of(segments) if are_lengths else segments
    return _segments.segment_reduce_backward(grad, output, data, offsets, *options)


@functools.lru_cache(maxsize=1024)
def _check_signature(
    data: _Spec, lengths: _Spec, indices: _Spec, offsets: _Spec, reduce: str, axis: int
) -> None:
    """Raise what the CPU raises whatever the tensors hold."""
    stand_in, *segments = (
        spec and torch.zeros((), dtype=spec[1], device="cpu").expand(spec[0])
        for spec in (data, lengths, indices, offsets)
    )
    options = dict(zip(("lengths", "indices", "offsets"), segments, strict=True))
    # Without `unsafe` the CPU would object that the stand-in lengths do not add up.
    check_on_cpu(aten.segment_reduce, (stand_in, reduce), {**options, "axis": axis, "unsafe": True})


def _check_lengths(lengths: np.ndarray, size: int) -> None:
    if (lengths < 0).any():
        raise RuntimeError(f"segment_reduce got a negative length, {lengths.min()}")
    totals = lengths.sum(-1)
    if (totals != size).any():
        raise RuntimeError(f"segment_reduce needs lengths that add up to {size}, got {totals}")


def _segments_beside(
    data: torch.Tensor, lengths: torch.Tensor | None, offsets: torch.Tensor | None
) -> tuple[torch.Tensor, bool]:
    segments = lengths if offsets is None else offsets
    assert segments is not None
    return segments.to(data.device), offsets is None


def _spec(tensor: torch.Tensor | None) -> _Spec:
    return None if tensor is None else (tensor.shape, tensor.dtype)


def _float(number: float | None) -> float | None:
    return None if number is None else float(number)


Fix(
    "segment_reduce",
    "runs on the host",
    FLOATS,
    _example,
    # Not `Fix.lower`, whose check of the arguments knows nothing of how lengths must add up.
    bindings=[
        Binding(aten.segment_reduce.default, "XLA", lambda: _forward),
        Binding(aten._segment_reduce_backward.default, "XLA", lambda: _backward),
    ],
)
