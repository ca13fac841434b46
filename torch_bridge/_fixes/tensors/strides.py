"""`stride`, `storage_offset` and `as_strided`, for tensors that have no strides.

To the program, a view has the layout that it would have on the CPU. torch's own code, in C++ and in
compiled graphs, still finds every XLA tensor contiguous and starting at 0. Its calls of
`as_strided` can mean either layout, and only their strides tell which.
"""

import functools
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
from torch_bridge._fixes.tensors import methods
from torch_bridge._fixes.tensors.layout import Layout, changes_dtype, is_slice, layout_of
from torch_bridge._runtime import targets, views
from torch_bridge._runtime.dispatcher import base_of
from torch_bridge._runtime.mutation import memory_of


def _stride(stock: Kernel, self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    claim = stock(self, *args, **kwargs)
    if methods.is_called_by_torch() or (layout := _shown_layout(self)) is None:
        return claim
    [dim] = [*args, *kwargs.values()] or [None]
    return layout.strides if dim is None else layout.strides[dim]


def _storage_offset(stock: Kernel, self: torch.Tensor) -> Any:
    claim = stock(self)
    if methods.is_called_by_torch() or (layout := _shown_layout(self)) is None:
        return claim
    return layout.offset


as_strided = Fix(
    "as_strided",
    "starts at the front of a slice's base, not at the slice; writes ignore gaps in the strides; "
    "`stride` and `storage_offset` of a view are those of a copy",
    on_host=True,
    needs=("contiguous",),
    example=lambda x: (
        with_gradient(lambda x: x[2:].as_strided((2, 2), (1, 1)))(x),
        x.as_strided_scatter(x[2:, :2], (2, 2), (6, 3)),
    ),
    while_on=functools.partial(methods.replaced, stride=_stride, storage_offset=_storage_offset),
)
as_strided.wrap(targets.TRACE_VALUE)(methods.as_torchs_own)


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
    layout = layout_of(self)
    if layout is None or len(size) != len(stride):
        return stock(self, size, stride, storage_offset)
    if not _reaches_storage(self, layout) or not (
        _is_from_program() or _means_the_storage(self, layout, size, stride, storage_offset)
    ):
        # The extra view hides a slice's base from torch_xla.
        return stock(self.view(self.shape), size, stride, storage_offset)
    whole = _base_for_autograd(self)
    if whole is None:
        whole = views.whole_storage(self)
    result = stock(whole, size, stride, _start(layout, storage_offset))
    return correct_gradients(result, functools.partial(_only_inside, layout))


@as_strided.wrap(aten.as_strided.default, key="Functionalize")
def _as_strided_in_inference(
    stock: Kernel,
    self: torch.Tensor,
    size: list[int],
    stride: list[int],
    storage_offset: int | None,
) -> torch.Tensor:
    missed_autograd = torch.is_inference_mode_enabled() or self.is_inference()
    if missed_autograd and (layout := _shown_layout(self)) and _is_from_program():
        return stock(views.whole_storage(self), size, stride, _start(layout, storage_offset))
    return stock(self, size, stride, storage_offset)


def _start(layout: Layout, storage_offset: int | None) -> int:
    return layout.offset if storage_offset is None else storage_offset


def _only_inside(layout: Layout, gradient: torch.Tensor) -> torch.Tensor:
    inside = torch.zeros(gradient.shape, dtype=torch.bool, device="cpu")
    inside.as_strided(layout.shape, layout.strides, layout.offset).fill_(True)
    return gradient.where(inside.to(gradient.device), 0)


def _is_from_program() -> bool:
    return methods.is_replaced("contiguous") and methods.is_called_by_program("as_strided")


def _shown_layout(view: torch.Tensor) -> Layout | None:
    """The program is shown only a layout that `as_strided` will follow, with `contiguous` fixed."""
    layout = layout_of(view) if methods.is_replaced("contiguous") else None
    with views.unseen_by_subclasses():
        return layout if layout and _reaches_storage(view, layout) else None


def _reaches_storage(view: torch.Tensor, layout: Layout) -> bool:
    if not layout.is_exact or view.is_conj() or view.is_neg() or changes_dtype(view):
        return False
    return not view.requires_grad or _base_for_autograd(view) is not None


def _base_for_autograd(view: torch.Tensor) -> torch.Tensor | None:
    """The base of `view`, if it holds all of the storage in order, and passes gradients on."""
    base = base_of(view)
    if base is None or base.requires_grad != view.requires_grad:
        return None
    if memory_of(base) != memory_of(view):  # one of them has been given other `data`
        return None
    layout, is_whole = layout_of(base), base.nbytes == base.untyped_storage().nbytes()
    return base if is_whole and (layout is None or layout.is_contiguous) else None


def _means_the_storage(
    view: torch.Tensor, layout: Layout, size: list[int], stride: list[int], offset: int | None
) -> bool:
    """Where the call does not tell, we follow torch_xla, which looks through a slice alone."""
    if (offset or 0) + _reach(size, stride) > view.numel():
        return True
    if layout.is_contiguous:
        return offset is not None and (is_slice(view) or offset >= layout.offset)
    claimed, real = _steps(layout.shape, view.stride()), _steps(layout.shape, layout.strides)
    given = _steps(size, stride)
    return not given & (claimed - real) and (is_slice(view) or bool(given & (real - claimed)))


def _steps(size: Sequence[int], stride: Sequence[int]) -> set[int]:
    return {step for count, step in zip(size, stride, strict=True) if count > 1}
