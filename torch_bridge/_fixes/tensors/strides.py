"""`as_strided`, for tensors that have no strides.

Every XLA tensor says that it is contiguous and starts at 0, so `contiguous()` never copies. A call
on a view can thus mean one of two layouts: the one that the view claims, if the program asked for
its strides, or the one that it would have on the CPU, inside its base.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from torch_bridge._dispatch.examples import with_gradient
from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._fixes.arguments import Sizes, aten
from torch_bridge._fixes.ops.backward import correct_gradients
from torch_bridge._runtime.dispatcher import (
    TorchDispatchMode,
    base_of,
    is_tracing_without_data,
    same_view,
)

as_strided = Fix(
    "as_strided",
    "starts at the front of a slice's base, not at the slice; writes ignore gaps in the strides",
    on_host=True,
    example=lambda x: (
        with_gradient(lambda x: x[2:].as_strided((2, 2), (1, 1)))(x),
        x.as_strided_scatter(x[2:, :2], (2, 2), (6, 3)),
    ),
)


def _reach(size: list[int], stride: list[int]) -> int:
    return 1 + sum((count - 1) * step for count, step in zip(size, stride, strict=True))


def _has_gaps(size: list[int], stride: list[int]) -> bool:
    return _reach(size, stride) > math.prod(size) > 0


@as_strided.lower(aten.as_strided_scatter.default, when=_has_gaps)
def _as_strided_scatter(
    self: Array, src: Array, size: Sizes, stride: Sizes, storage_offset: int | None
) -> Array:
    steps = zip(jnp.indices(size, jnp.int32, sparse=True), stride, strict=True)
    places = sum((numbers * step for numbers, step in steps), storage_offset or 0)
    return self.ravel().at[places].set(src.astype(self.dtype)).reshape(self.shape)


@as_strided.wrap(aten.as_strided.default, key="AutogradXLA")
def _as_strided(
    stock: Kernel,
    self: torch.Tensor,
    size: list[int],
    stride: list[int],
    storage_offset: int | None,
) -> torch.Tensor:
    """Only the base of a view holds all of its storage, and only autograd knows the base."""
    base = None if is_tracing_without_data() else base_of(self)
    if base is None or len(size) != len(stride):
        return stock(self, size, stride, storage_offset)
    layout, is_slice = _layout_on_cpu(self, base)
    if layout is None or not _means_the_base(layout, is_slice, size, stride, storage_offset):
        # The extra view hides a slice's base from torch_xla.
        return stock(self.view(self.shape), size, stride, storage_offset)
    if (base.dtype, base.requires_grad) != (self.dtype, self.requires_grad):
        return stock(self, size, stride, storage_offset)
    start = layout.storage_offset()
    result = stock(base, size, stride, start if storage_offset is None else storage_offset)

    def only_inside_view(gradient: torch.Tensor) -> torch.Tensor:
        inside = torch.zeros(base.shape, dtype=torch.bool, device="cpu")
        inside.as_strided(layout.shape, layout.stride(), start).fill_(True)
        return gradient.where(inside.to(gradient.device), 0)

    return correct_gradients(result, only_inside_view)


class _LastOp(TorchDispatchMode):
    op: Any = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.op = op
        return op(*args, **(kwargs or {}))


def _layout_on_cpu(view: torch.Tensor, base: torch.Tensor) -> tuple[torch.Tensor | None, bool]:
    """`view` with the CPU's strides, if it is a view there too; and whether it is a slice."""
    last = _LastOp()
    try:
        layout = same_view(view, torch.empty(base.shape, dtype=base.dtype, device="meta"), last)
    except RuntimeError:  # there `reshape` makes a copy
        return None, False
    return layout, last.op is aten.slice.Tensor


def _means_the_base(
    layout: torch.Tensor, is_slice: bool, size: list[int], stride: list[int], offset: int | None
) -> bool:
    """Where the call does not tell, we follow torch_xla, which looks through a slice alone."""
    if (offset or 0) + _reach(size, stride) > layout.numel():
        return True
    if layout.is_contiguous():
        return offset is not None and (is_slice or offset >= layout.storage_offset())
    claimed = _steps(layout.shape, layout.contiguous().stride())
    real, given = _steps(layout.shape, layout.stride()), _steps(size, stride)
    return not given & (claimed - real) and (is_slice or bool(given & (real - claimed)))


def _steps(size: Sequence[int], stride: Sequence[int]) -> set[int]:
    return {step for count, step in zip(size, stride, strict=True) if count > 1}
