"""Routing the ops of jagged XLA tensors to our implementations.

A jagged tensor is a Python subclass around its values. A call meets, in order, its
`__torch_function__`, autograd, functionalization and its `__torch_dispatch__`. torch_xla's tensors
rely on functionalization, which cannot hold a jagged tensor, so each stage needs a hook. Tensors
on other devices pass through every hook untouched.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_bridge._dispatch.blame import passing_on
from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._dispatch.schema import by_position
from torch_bridge._fixes.jagged import layout, ops, products
from torch_bridge._fixes.jagged.functionalization import functionalized, unwrapped
from torch_bridge._runtime import nested
from torch_bridge._runtime.dispatcher import OpOverload
from torch_bridge._runtime.nested import (
    NestedTensor,
    stored_values,
)

aten = torch.ops.aten

# These are bound above autograd, because torch's own formulas pad or reject the ragged dim.
_DIFFERENTIABLE: dict[OpOverload, Callable[..., Any]] = {
    aten.amax.default: ops.reduce,
    aten.amin.default: ops.reduce,
    aten.max.dim: ops.reduce,
    aten.min.dim: ops.reduce,
    aten.sum.dim_IntList: ops.reduce,
    aten.mean.dim: ops.reduce,
    aten.max.default: ops.reduce_all,
    aten.min.default: ops.reduce_all,
    aten.sum.default: ops.reduce_all,
    aten.mean.default: ops.reduce_all,
    aten._softmax.default: ops.softmax,
    aten.to_padded_tensor.default: ops.to_padded,
    aten._nested_from_padded_tensor.default: ops.from_padded,
}
_HANDLERS: dict[OpOverload, Callable[..., Any]] = {
    **_DIFFERENTIABLE,
    aten.argmax.default: ops.reduce,
    aten.argmin.default: ops.reduce,
    aten._nested_view_from_jagged.default: layout.view_from_jagged,
    aten._to_copy.default: layout.to_copy,
}
# Autograd gives these a dense operand of its own, which `__torch_function__` never sees.
_MIXED_IN_BACKWARD = (
    aten.where.self,
    aten.native_layer_norm_backward.default,
    aten._nested_select_backward.default,
)
_to_padded = functools.partial(ops.to_padded, aten.to_padded_tensor.default)
_FUNCTIONS: dict[Any, Kernel] = {
    # The aten op takes its padding as a double, which cannot hold every int64.
    torch.Tensor.to_padded_tensor: _to_padded,
    torch.nested.to_padded_tensor: _to_padded,
    nested.nested_view_from_jagged: layout.view,
    nested.nested_from_padded_tensor: functools.partial(
        ops.from_padded, aten._nested_from_padded_tensor.default
    ),
    torch.matmul: products.matmul,
    torch.linalg.matmul: products.matmul,
    torch.Tensor.matmul: products.matmul,
    torch.Tensor.__matmul__: products.matmul,
    torch.bmm: products.bmm,
    torch.Tensor.bmm: products.bmm,
    torch.nn.functional.linear: products.linear,
    torch.nn.functional.scaled_dot_product_attention: products.attention,
}
_NEED_THE_TENSORS_THEMSELVES = {"__get__", "__set__", "backward", "grad"}


def _example(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    offsets = torch.tensor([0, 3, 4], device=x.device)
    rows = torch.nested.nested_tensor_from_jagged(x, offsets, max_seqlen=3)
    extremes = (rows.amax(1), rows.argmin(1)) if x.is_floating_point() else ()
    return rows.to_padded_tensor(1), rows.sum(1), *extremes


jagged = Fix(
    "jagged", "cannot build jagged tensors, and pads moved ones on the host", example=_example
)


def _on_xla(argument: Any) -> bool:
    if isinstance(argument, NestedTensor):
        return _on_xla(stored_values(argument))
    if isinstance(argument, torch.device):
        return argument.type == "xla"
    if isinstance(argument, list | tuple):
        return any(map(_on_xla, argument))
    return isinstance(argument, torch.Tensor) and argument.device.type == "xla"


@jagged.wrap(nested.TORCH_FUNCTION)
@torch.compiler.disable
def _torch_function(stock: Kernel, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The first thing that `NestedTensor.__torch_function__` tries."""
    if not _on_xla((*args, *kwargs.values())):
        return stock(func, *args, **kwargs)
    if func in _FUNCTIONS:
        return _FUNCTIONS[func](*args, **kwargs)
    if getattr(func, "__name__", None) in _NEED_THE_TENSORS_THEMSELVES:
        return stock(func, *args, **kwargs)
    args, kwargs = unwrapped((args, kwargs))
    with contextlib.suppress(NotImplementedError):
        return stock(func, *args, **kwargs)
    with nested.without_subclass_functions():
        return passing_on(func)(*args, **kwargs)


@jagged.wrap(nested.LOOKUP)
@torch.compiler.disable
def _torch_dispatch(stock: Kernel, op: OpOverload, /, *args: Any, **kwargs: Any) -> Kernel | None:
    """Look up what `NestedTensor.__torch_dispatch__` runs for `op`."""
    handler = stock(op, *args, **kwargs)
    if handler is None or not _on_xla((*args, *kwargs.values())):
        return handler
    nested.break_graph_if_compiling()
    if op in _HANDLERS:
        handler = functools.partial(_HANDLERS[op], op)
    return functools.partial(functionalized, handler)


@jagged.wrap(*_DIFFERENTIABLE, key="AutogradNestedTensor")
@jagged.wrap(aten._nested_view_from_jagged.default, key="Functionalize")
@torch.compiler.disable
def _to_handler(op: OpOverload, stock: Kernel, *values: Any) -> Any:
    handler = by_position(op, functools.partial(_HANDLERS[op], op)) if _on_xla(values) else stock
    return handler(*values)


@jagged.wrap(*_MIXED_IN_BACKWARD, key="AutogradNestedTensor")
@torch.compiler.disable
def _skip_functionalization(stock: Kernel, keys: Any, *values: Any) -> Any:
    return stock(keys.remove(torch.DispatchKey.Functionalize) if _on_xla(values) else keys, *values)
