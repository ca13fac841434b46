"""The layout that a view on the device would have on the CPU.

A tensor that is no view is taken to be contiguous.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from torch_bridge._runtime import views
from torch_bridge._runtime.dispatcher import unseen


class Layout(NamedTuple):
    """`is_exact` is false after a step that the CPU refuses, which is taken for a copy."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    is_contiguous: bool
    is_exact: bool


_WITHOUT_EFFECT = frozenset(
    {"alias", "detach", "lift_fresh", "_conj", "_neg_view", "_fw_primal", "_make_dual"}
)
_KEEPING_ORDER = _WITHOUT_EFFECT | {
    *("view", "_unsafe_view", "unsqueeze", "squeeze", "squeeze_dim", "squeeze_dims")
}
_CHANGING_DTYPE = {"view_dtype", "view_as_real", "view_as_complex"}
_REAL = {1: torch.uint8, 2: torch.float16, 4: torch.float32, 8: torch.float64}
_COMPLEX = {8: torch.complex64}
aten = torch.ops.aten
_OPS: dict[str, Callable[..., torch.Tensor]] = {
    "diagonal": aten.diagonal.default,
    "expand": lambda x, size, _implicit: x.expand(size),
    "permute": aten.permute.default,
    "select_int": aten.select.int,
    "slice_Tensor": aten.slice.Tensor,
    "split_Tensor": aten.split.Tensor,
    "split_with_sizes": aten.split_with_sizes.default,
    "squeeze": aten.squeeze.default,
    "squeeze_dim": aten.squeeze.dim,
    "squeeze_dims": aten.squeeze.dims,
    "t": aten.t.default,
    "transpose": aten.transpose.int,
    "transpose_int": aten.transpose.int,
    "unbind_int": aten.unbind.int,
    "unfold": aten.unfold.default,
    "unsqueeze": aten.unsqueeze.default,
    "view": aten.view.default,
    "view_as_complex": aten.view_as_complex.default,
    "view_as_real": aten.view_as_real.default,
    "view_dtype": aten.view.dtype,
}
_READABLE = {*_OPS, "as_strided", "_unsafe_view"}
_KNOWN = _WITHOUT_EFFECT | _READABLE


def may_be_reordered(x: torch.Tensor) -> bool:
    """Whether `x` is an XLA view whose layout can differ from the contiguous one that it claims."""
    if not views.is_view(x) or _KEEPING_ORDER.issuperset(views.step_names(x)):
        return False
    return views.holds_xla_data(x)


def layout_of(x: torch.Tensor) -> Layout | None:
    """None where we know no better than what `x` claims."""
    if not (may_be_reordered(x) and _KNOWN.issuperset(views.step_names(x))):
        return None
    if torch.jit.is_tracing():
        with views.untraced():
            return layout_of(x)
    with views.unseen_by_subclasses():
        whole = views.whole_base(x)
        if whole is None:
            whole = views.whole_storage(x)
        try:
            steps = views.steps_of(x, whole.numel(), among=_READABLE)
            return _replayed(whole.shape, _first_dtype(whole, steps), steps)
        except TypeError:  # a size that depends on the data has no hash
            return None
        except RuntimeError:  # `_unsafe_view` was taken of a part of the storage
            return None


def _first_dtype(whole: torch.Tensor, steps: tuple[views.Step, ...]) -> torch.dtype:
    """One as wide as that of the tensor which made the storage, and which the steps accept."""
    change = next((step.name for step in steps if step.name in _CHANGING_DTYPE), None)
    if change is None:
        return whole.dtype
    width = whole.untyped_storage().nbytes() // max(whole.numel(), 1)
    return (_COMPLEX if change == "view_as_real" else _REAL).get(width, torch.complex128)


def changes_dtype(view: torch.Tensor) -> bool:
    return not _CHANGING_DTYPE.isdisjoint(views.step_names(view))


def is_slice(view: torch.Tensor) -> bool:
    return [n for n in views.step_names(view) if n not in _WITHOUT_EFFECT][-1] == "slice_Tensor"


def is_contiguous(x: torch.Tensor) -> bool:
    layout = layout_of(x)
    return layout is None or layout.is_contiguous


def can_view(layout: Layout, like: torch.Tensor) -> bool:
    """Whether the CPU has a view of the shape of `like`."""
    if not torch.jit.is_tracing():
        with views.unseen_by_subclasses():
            return _can_view(layout, like.shape)
    with views.untraced():
        return can_view(layout, like)


@functools.lru_cache(maxsize=4096)
def _can_view(layout: Layout, shape: tuple[int, ...]) -> bool:
    with unseen():
        try:
            torch.empty_strided(layout.shape, layout.strides, device="meta").view(shape)
        except RuntimeError:
            return False
    return True


@functools.lru_cache(maxsize=4096)
def _replayed(
    shape: tuple[int, ...], dtype: torch.dtype, steps: tuple[views.Step, ...]
) -> Layout | None:
    with unseen():
        x, is_exact = torch.empty(shape, dtype=dtype, device="meta"), True
        for step in steps:
            try:
                x = _taken(step, x)
            except RuntimeError:
                try:
                    x, is_exact = _taken(step, x.new_empty(x.shape)), False
                except (RuntimeError, IndexError):
                    return None
        return Layout(
            tuple(x.shape), x.stride(), int(x.storage_offset()), x.is_contiguous(), is_exact
        )


def _taken(step: views.Step, x: torch.Tensor) -> torch.Tensor:
    if step.name == "as_strided":  # on the device it counts from the start of its input
        if not x.is_contiguous():
            raise RuntimeError("these strides are those of a contiguous copy")
        size, stride, offset = step.arguments
        return x.as_strided(size, stride, x.storage_offset() + (offset or 0))
    result = _OPS[step.name](x, *step.arguments)
    return result if step.output is None else result[step.output]
