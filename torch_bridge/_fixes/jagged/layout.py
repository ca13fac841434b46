"""Building jagged XLA tensors. Offsets and lengths are checked while they are on the host."""

from typing import Any

import torch

from torch_bridge._dispatch.dtypes import INTEGERS
from torch_bridge._runtime.dispatcher import OpOverload
from torch_bridge._runtime.nested import (
    JAGGED_OPS_TABLE,
    NestedTensor,
    ragged_dim,
    share_ragged_size,
    stored_values,
    without_subclass_functions,
)
from xla_ops.internal import check_lengths, check_offsets, check_shapes


def view(*args: Any, **kwargs: Any) -> NestedTensor:
    """`torch._nested_view_from_jagged` for values on the XLA device."""
    op = torch.ops.aten._nested_view_from_jagged.default
    if torch.is_inference_mode_enabled():
        # torch refuses to record an inference tensor as a view of values made outside that mode.
        return view_from_jagged(op, *args, **kwargs)
    with without_subclass_functions():
        return op(*args, **kwargs)


def view_from_jagged(
    op: OpOverload,
    values: torch.Tensor,
    offsets: torch.Tensor,
    dummy: NestedTensor,
    lengths: torch.Tensor | None = None,
    ragged_idx: int = 1,
    min_seqlen: torch.Tensor | None = None,
    max_seqlen: torch.Tensor | None = None,
) -> NestedTensor:
    _check(values, offsets, lengths, ragged_idx)
    seqlens = {"min_seqlen": min_seqlen, "max_seqlen": max_seqlen}
    return NestedTensor(
        values,
        _beside(values, offsets),
        lengths=None if lengths is None else _beside(values, lengths),
        _ragged_idx=ragged_idx,
        _metadata_cache={name: size for name, size in seqlens.items() if size is not None},
    )


def to_copy(op: OpOverload, x: NestedTensor, **options: Any) -> NestedTensor:
    _check(stored_values(x), x.offsets(), x.lengths(), ragged_dim(x))
    return JAGGED_OPS_TABLE[op](x, **options)


def _check(
    values: torch.Tensor, offsets: torch.Tensor, lengths: torch.Tensor | None, ragged_idx: int
) -> None:
    name = "a jagged tensor"
    if values.dim() < ragged_idx:
        raise ValueError(
            f"{name} that is ragged in dim {ragged_idx} needs at least {ragged_idx}-d values, "
            f"got shape {tuple(values.shape)}"
        )
    for role, vector in (("offsets", offsets), ("lengths", lengths)):
        if vector is not None and vector.dtype not in INTEGERS:
            raise TypeError(f"{name} needs integer {role}, got {vector.dtype}")
    check_shapes(name, offsets.shape, None if lengths is None else lengths.shape)
    size = values.shape[ragged_idx - 1]
    host_offsets = offsets.numpy() if offsets.is_cpu else None
    if host_offsets is not None:
        check_offsets(name, host_offsets, size)
    if lengths is not None and lengths.is_cpu:
        check_lengths(name, lengths.numpy(), host_offsets, size)


def _beside(values: torch.Tensor, vector: torch.Tensor) -> torch.Tensor:
    """`vector` on the device of `values`. Every copy of it stands for the same ragged size."""
    if vector.device == values.device:
        return vector
    moved = vector.to(values.device)
    share_ragged_size(moved, vector)
    return moved
