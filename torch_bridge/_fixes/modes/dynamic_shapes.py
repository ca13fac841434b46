"""Leaving to torch_xla the ops on a tensor that has a dynamic dimension for export.

Our modules are for fixed shapes, and such a tensor shows torch an ordinary one. Only lowering its
graph tells the two apart, so we do that for each call while a marked tensor may be in a graph.
"""

import contextlib
import contextvars
import dataclasses
import weakref
from typing import Any

import torch

from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._dispatch.rules import suspended_by
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import state, targets, xla
from torch_bridge._runtime.dispatcher import tree_leaves


def _example(x: torch.Tensor) -> bool:
    """Whether the result's first dimension is still dynamic."""
    if not is_on_xla(x):
        return True
    x = xla.upload(x.cpu(), x.device)
    xla.mark_dynamic(x, 0)
    return "-> tensor<?x6x" in xla.stablehlo_text([x.relu()])


dynamic_shapes = Fix(
    "dynamic_shapes",
    "nothing: this keeps the other fixes away from an export with a dynamic dimension",
    guard=True,
    dtypes=(torch.float32,),
    example=_example,
    while_on=lambda: contextlib.closing(_marks),
)


@dataclasses.dataclass
class _Export:
    """An export is one graph, which would be lowered again for each of its ops."""

    nodes_to_read: int = 200_000  # a few seconds; later ops all go to torch_xla


_export = contextvars.ContextVar[_Export | None]("export", default=None)


class _Marks:
    """The marked tensors. The graphs of their results outlive them, until the next step."""

    def __init__(self) -> None:
        self.tensors: list[weakref.ref[torch.Tensor]] = []

    def keep(self, tensors: list[weakref.ref[torch.Tensor]]) -> None:
        self.tensors = tensors
        (suspended_by.add if tensors else suspended_by.discard)(_has_dynamic_operand)

    def close(self) -> None:
        self.keep([])


_marks: _Marks = _Marks()


def _has_dynamic_operand(values: tuple[Any, ...]) -> bool:
    export = _export.get()
    if export is not None and export.nodes_to_read < 0:
        return True
    tensors = [x for x in tree_leaves(values) if is_on_xla(x) and not state.has_own_dispatch(x)]
    is_dynamic, nodes = state.has_unbounded_size(tensors)
    if export is not None:
        export.nodes_to_read -= nodes
    return is_dynamic


@dynamic_shapes.wrap(targets.MARK_DYNAMIC)
def _mark_dynamic(stock: Kernel, tensor: torch.Tensor, dim: int) -> None:
    stock(tensor, dim)
    _marks.keep([*_marks.tensors, weakref.ref(tensor)])


@dynamic_shapes.wrap(targets.STEP_MARKER)
def _step(stock: Kernel, *args: Any, **kwargs: Any) -> None:
    stock(*args, **kwargs)
    if _marks.tensors:
        _marks.keep([reference for reference in _marks.tensors if reference() is not None])


@dynamic_shapes.wrap(targets.EXPORT)
def _export_bundle(stock: Kernel, *args: Any, **kwargs: Any) -> Any:
    before, token = _marks.tensors, _export.set(_Export())
    try:
        return stock(*args, **kwargs)
    finally:
        _export.reset(token)
        _marks.keep(before)  # a traceback could keep the export's own alive
