"""Ops that programs and libraries define with `torch.library`, or in C++.

torch_xla leaves views and writes to functionalization, which torch turns off inside such an op.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_bridge._dispatch.blame import passing_on
from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._dispatch.stacks import lock
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import custom_ops as ops
from torch_bridge._runtime import targets, transforms, xla
from torch_bridge._runtime.dispatcher import (
    is_functional,
    is_tracing_without_data,
    never_compile,
    tree_leaves,
    tree_map_only,
    with_views,
)

_FOR_ANY_DEVICE = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
_CPU, _XLA = (torch.DispatchKeySet(key) for key in (torch.DispatchKey.CPU, torch.DispatchKey.XLA))
# For each op that has a kernel of ours: its dispatch key, and a function that removes it.
_kernels: dict[str, tuple[str, Callable[[], None]]] = {}
_is_on = False


def _serving_all() -> contextlib.ExitStack:
    def switch(on: bool) -> None:
        global _is_on
        with lock:
            _is_on = on
            for name in ops.custom_op_names() if on else list(_kernels):
                _serve(name)

    with contextlib.ExitStack() as undo:
        undo.callback(switch, on=False)
        switch(on=True)
        return undo.pop_all()


def _example(x: torch.Tensor) -> torch.Tensor:
    @torch.library.custom_op("xla_ops_example::framed", mutates_args=())
    def framed(row: torch.Tensor) -> torch.Tensor:
        result = row.new_zeros(len(row) + 2)
        result[1:-1] = row
        return result

    return framed(x[3])


custom_op = Fix(
    "custom_op",
    "loses writes to slices inside a custom op, and refuses one that writes to its arguments",
    dtypes=(torch.float32,),
    example=_example,
    while_on=_serving_all,
)


@custom_op.wrap(targets.FIND_OP)
def _find_op(stock: Kernel, qualname: str, *args: Any, **kwargs: Any) -> Any:
    """Python's first sight of an op, which is all that we learn of one that C++ defines."""
    op, overloads = stock(qualname, *args, **kwargs)
    if op is not None and ops.is_custom(qualname):
        for overload in overloads:
            _serve(f"{qualname}.{overload}" if overload else qualname)
    return op, overloads


@custom_op.wrap("torch.library.Library.impl")
def _add_kernel(stock: Kernel, self: Any, op_name: Any, *args: Any, **kwargs: Any) -> None:
    name = ops.qualified_name(self, op_name)
    if not ops.is_custom(name):
        return stock(self, op_name, *args, **kwargs)
    with lock:
        _release(name)
        try:
            return stock(self, op_name, *args, **kwargs)
        finally:
            _serve(name)


@custom_op.wrap(targets.HAS_OWN_KERNEL)
def _has_own_kernel(stock: Kernel, name: str, key: Any) -> bool:
    """torch.compile functionalizes an op only if it has no kernel for that, as ours is not."""
    found = stock(name, key)
    ours = _kernels.get(name)
    return found and not (ours and ours[0] == getattr(key, "name", key))


@custom_op.wrap(targets.FUNCTIONALIZE_BY_BASES)
def _functionalize(stock: Kernel, mode: Any, op: Any, args: Any, kwargs: Any) -> Any:
    """torch's newer way finds each view in its base by strides, which the device does not keep."""
    is_ours = any(map(is_on_xla, tree_leaves((args, kwargs))))
    older = passing_on(transforms.functionalize_by_arguments)
    return (older if is_ours else stock)(mode, op, args, kwargs)


@custom_op.wrap(targets.SPLIT_COMPILED)
def _compile_graph(stock: Kernel, module: torch.fx.GraphModule, inputs: Any) -> Any:
    nodes = module.graph.find_nodes(op="call_function", target=transforms.WRITING_TO_COPIES)
    if nodes:
        for node in nodes:
            with module.graph.inserting_before(node):
                call = module.graph.call_function(
                    transforms.write_to_copies, node.args, node.kwargs
                )
            node.replace_all_uses_with(call, propagate_meta=True)
            module.graph.erase_node(node)
        module.recompile()
    return stock(module, inputs)


def _release(name: str) -> None:
    if name in _kernels:
        _kernels.pop(name)[1]()


def _serve(name: str) -> None:
    """Give the op the kernel of ours that it now needs, if any."""
    with lock:
        _release(name)
        schema = ops.schema_named(name) if _is_on else None
        if schema is None or ops.has_own_kernel(name, "CompositeImplicitAutograd", "Functionalize"):
            return
        # torch keeps one Python kernel for an op and a key, so we cannot wrap the owner's in place.
        if any(p.alias_info for p in schema.arguments) or ops.has_python_kernel(name, "XLA"):
            key, kernel = "Functionalize", _around_functionalization(name, schema)
        elif ops.has_own_kernel(name, *_FOR_ANY_DEVICE) and not ops.has_own_kernel(name, "XLA"):
            key, kernel = "XLA", _with_functionalization(name)
        else:
            return
        never_compile(kernel)
        _kernels[name] = key, ops.register(name, key, kernel)


def _with_functionalization(name: str) -> Kernel:
    stock = torch.library.get_kernel(name, "XLA").call_boxed

    def kernel(keys: torch.DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
        tensors = list(filter(is_on_xla, tree_leaves((args, kwargs))))
        if tensors and ops.is_below_functionalization() and not any(map(is_functional, tensors)):
            return with_views(functools.partial(stock, keys))(*args, **kwargs)
        return stock(keys, *args, **kwargs)

    return kernel


def _around_functionalization(name: str, schema: torch.FunctionSchema) -> Kernel:
    """The op's kernel gets the caller's own tensors, so that its writes reach their aliases."""
    stock = torch.library.get_kernel(name, "Functionalize").call_boxed

    def kernel(keys: torch.DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
        if keys.has(torch.DispatchKey.XLA) and not is_tracing_without_data():
            if ops.has_own_kernel(name, "XLA", *_FOR_ANY_DEVICE):
                return torch.library.get_kernel(name, "XLA").call_boxed(_XLA, *args, **kwargs)
            if schema.is_mutable and ops.has_own_kernel(name, "CPU"):
                return _on_host(name, schema, args, kwargs)
        return stock(keys, *args, **kwargs)

    return kernel


def _on_host(name: str, schema: torch.FunctionSchema, args: Any, kwargs: Any) -> Any:
    """An op that only the CPU has writes to copies, which then go back to the device."""
    tensors = {id(x): x for x in tree_leaves((args, kwargs)) if is_on_xla(x)}
    if not tensors:
        raise NotImplementedError(f"{name} has no kernel for the XLA device")
    xla.count_fallback(name)
    copies = {key: x.cpu() for key, x in tensors.items()}
    sent = tree_map_only(torch.Tensor, lambda x: copies.get(id(x), x), (args, kwargs))
    result = torch.library.get_kernel(name, "CPU").call_boxed(_CPU, *sent[0], **sent[1])
    given = dict(zip((p.name for p in schema.arguments), args, strict=False)) | kwargs
    written = [given.get(p.name) for p in schema.arguments if p.is_write]
    for x in filter(is_on_xla, tree_leaves(written)):
        x.copy_(copies[id(x)].to(x.device))
    originals = {id(copies[key]): x for key, x in tensors.items()}
    device = next(iter(tensors.values())).device
    return tree_map_only(
        torch.Tensor, lambda x: originals[id(x)] if id(x) in originals else x.to(device), result
    )
