"""torch_geometric's `EdgeIndex` and `Index`, which are subclasses around a tensor.

torch turns functionalization off for their `__torch_dispatch__`, and torch_xla's views need it.
"""

import contextlib
import importlib
from typing import Any

import torch

from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._dispatch.libraries import Library
from torch_bridge._fixes.tensors import methods
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import xla
from torch_bridge._runtime.dispatcher import (
    dispatch_key,
    is_functional,
    is_tracing_without_data,
    to_functional,
    tree_leaves,
    tree_map_only,
    with_views,
)


def _classes() -> tuple[Any, ...]:
    library = importlib.import_module("torch_geometric")
    return library.EdgeIndex, library.Index


def _functionalized(stock: Kernel, classes: tuple[Any, ...]) -> Kernel:
    def is_unwrapped(x: Any) -> bool:
        return is_on_xla(x) and not (isinstance(x, classes) or is_functional(x))

    def dispatch(cls: type, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves, target = tree_leaves((args, kwargs)), (kwargs or {}).get("device")
        is_ours = any(map(is_on_xla, leaves)) or (target is not None and target.type == "xla")
        if not is_ours or is_tracing_without_data():
            return stock(cls, op, types, args, kwargs)
        if not any(map(is_unwrapped, leaves)):
            with dispatch_key(torch.DispatchKey.Functionalize, on=True):
                return stock(cls, op, types, args, kwargs)

        # Functionalization has unwrapped the plain operands, and can wrap only plain results.
        def as_plain_tensors() -> Any:
            wrapped = tree_map_only(is_unwrapped, to_functional, (args, kwargs))
            return tree_map_only(
                classes, lambda x: x.as_tensor().clone(), stock(cls, op, types, *wrapped)
            )

        return with_views(as_plain_tensors)()

    return dispatch


def _dispatching() -> contextlib.ExitStack:
    classes = () if xla.flag_is_set("XLA_DISABLE_FUNCTIONALIZATION") else _classes()
    with contextlib.ExitStack() as undo:
        for kind in classes:
            dispatch = _functionalized(kind.__torch_dispatch__.__func__, classes)
            undo.enter_context(
                methods.attribute_set("__torch_dispatch__", classmethod(dispatch), kind)
            )
        return undo.pop_all()


def _example(x: torch.Tensor) -> torch.Tensor:
    edges = _classes()[0](torch.tensor([[3, 0, 3], [1, 2, 0]]).to(x.device))
    return x.index_select(0, edges[0])


edge_index = Fix(
    "edge_index",
    "torch_geometric's `EdgeIndex` and `Index` crash when moved, and raise when indexed",
    dtypes=(torch.float32,),
    example=_example,
    needs=("data_ptr",),  # by which they tell a copy from a write
    while_on=_dispatching,
    library=Library("torch_geometric", ">=2.8,<3"),
)
