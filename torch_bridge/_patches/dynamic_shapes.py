"""Leaving to torch_xla the tensors that have a dynamic dimension for export.

Our modules are for fixed shapes, and such a tensor shows torch an ordinary one.
"""

import re
import weakref
from typing import Any

import torch

from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._dispatch.kernels import vetoes
from torch_bridge._graph import runtime
from torch_bridge._graph.splice import is_on_xla

_DYNAMIC_NODE = re.compile(r"dynamic_dims: \(\d")


def _example(x: torch.Tensor) -> bool:
    """Whether the result's first dimension is still dynamic."""
    if not is_on_xla(x):
        return True
    runtime.mark_dynamic(x, 0)
    return "-> tensor<?x6x" in runtime.stablehlo_text([x.relu()])


dynamic_shapes = Fix(
    "dynamic_shapes",
    "nothing: this keeps the other fixes away from an export with a dynamic dimension",
    guard=True,
    dtypes=(torch.float32,),
    example=_example,
)


@dynamic_shapes.replace("torch_xla._XLAC._xla_mark_dynamic")
def _mark_dynamic(stock: Kernel, tensor: torch.Tensor, dim: int) -> None:
    stock(tensor, dim)
    # Reading each operand's graph is slow, so it stops when the export lets go of its inputs.
    _marked.add(id(tensor))
    weakref.finalize(tensor, _forget, id(tensor))
    vetoes[:] = [_depends_on_dynamic]


_marked: set[int] = set()


def _forget(tensor_id: int) -> None:
    _marked.discard(tensor_id)
    if not _marked:
        vetoes.clear()


def _depends_on_dynamic(values: tuple[Any, ...]) -> bool:
    return bool(_DYNAMIC_NODE.search(runtime.graph_text(list(filter(is_on_xla, values)))))
