"""Python numbers as operands, so that the next value reuses the compiled graph."""

import functools
from collections.abc import Collection, Hashable
from typing import Any

import numpy as np
import torch

from torch_bridge._runtime import steps, xla

Number = bool | int | float | complex


def scalar_dtype(value: Number, beside: Collection[torch.dtype] | None = None) -> torch.dtype:
    """The dtype that holds `value`.

    `beside` tensors of given dtypes it is the one that the CPU computes in, and at least float32.
    """
    wide = beside is None or {torch.float64, torch.complex128} & {
        *beside,
        torch.get_default_dtype(),
    }
    if isinstance(value, complex):
        return torch.complex128 if wide else torch.complex64
    if isinstance(value, float) or any(d.is_floating_point or d.is_complex for d in beside or ()):
        return torch.float64 if wide else torch.float32
    return torch.bool if isinstance(value, bool) else torch.int64


def as_tensor(number: Number, beside: torch.Tensor) -> torch.Tensor:
    """A 0-d tensor that promotes as `number` does, and holds it exactly if it can."""
    exact = torch.tensor(number, dtype=scalar_dtype(number), device="cpu")
    dtype = torch.result_type(beside, number)
    return exact if beside.ndim and dtype == beside.dtype != torch.bool else exact.to(dtype)


def scalar_on_device(
    value: Number, dtype: torch.dtype, device: torch.device, slot: Hashable
) -> torch.Tensor:
    """`value` as a parameter of the graph. Each use is a node, so the wiring ignores the value.

    Each `slot` has its own buffers: torch_xla merges parameters that share one, so two arguments
    that happened to be equal would make another graph.
    """
    # The repr tells -0.0 from 0.0, and lets one NaN find another.
    kind: Any = type(value)
    return xla.fresh_node(_upload(repr(value), kind, dtype, device, slot))


# Small, because every `sync()` visits each tensor that is alive.
@functools.lru_cache(maxsize=64)
def _upload(
    text: str, kind: type, dtype: torch.dtype, device: torch.device, slot: Hashable
) -> torch.Tensor:
    value = text == "True" if kind is bool else kind(text)
    if kind is int and value >= 2**63:  # torch takes these, and wraps them beside integers
        value = value - 2**64 if dtype == torch.int64 else float(value)
    return xla.upload(torch.from_numpy(np.array(value)).to(dtype), device)


forget_scalars = _upload.cache_clear


def forget_if_full() -> None:
    """Between steps. A full cache is mostly past values of a schedule, which slow each `sync()`."""
    usage = _upload.cache_info()
    # In the middle of another thread's step, a new buffer would make another graph.
    if usage.currsize == usage.maxsize and not steps.others_may_trace():
        forget_scalars()
