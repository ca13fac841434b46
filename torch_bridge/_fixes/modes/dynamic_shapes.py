"""Leaving ops to torch_xla while a tensor has a dynamic dimension for export.

Our modules are for fixed shapes, and such a tensor shows torch an ordinary one.
"""

import weakref
from typing import Any

import torch

from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._dispatch.rules import suspended_by
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import xla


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
)


@dynamic_shapes.wrap("torch_xla._XLAC._xla_mark_dynamic")
def _mark_dynamic(stock: Kernel, tensor: torch.Tensor, dim: int) -> None:
    stock(tensor, dim)
    suspended_by.add(id(tensor))
    weakref.finalize(tensor, suspended_by.discard, id(tensor))


@dynamic_shapes.wrap("torch_xla.stablehlo._exported_program_to_stablehlo_bundle")
def _export(stock: Kernel, *args: Any, **kwargs: Any) -> Any:
    try:
        return stock(*args, **kwargs)
    finally:
        suspended_by.clear()  # a traceback could keep the marked tensors alive
