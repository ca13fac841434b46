"""torch's private API for telling how a call is being differentiated or compiled."""

from typing import Any

import torch
from torch._dynamo import symbolic_convert
from torch._higher_order_ops.auto_functionalize import (
    auto_functionalized,
    auto_functionalized_dense,
    do_auto_functionalize,
    get_mutable_args,
)
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only

in_func_transform = torch._C._are_functorch_transforms_active
share_storage = torch._C._is_alias_of  # type: ignore[attr-defined]
# Trace an op that writes to its arguments as a call of `WRITING_TO_COPIES`.
functionalize_by_arguments = do_auto_functionalize
WRITING_TO_COPIES = auto_functionalized


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is one of torch.compile's stand-ins, which have a device but no data."""
    return isinstance(tensor, FunctionalTensor)


def real_inputs(aot_config: Any, stand_ins: list[Any]) -> list[Any]:
    """The arguments that torch.compile is tracing `stand_ins` for, as far as it knows them."""
    translator = getattr(symbolic_convert.tls, "current_tx", None)
    sources = aot_config.aot_autograd_arg_pos_to_source
    if translator is None or len(sources or ()) != len(stand_ins):
        return stand_ins
    real = {argument.source: argument.example for argument in translator.output.graphargs}
    return [real.get(*pair) for pair in zip(sources, stand_ins, strict=True)]


def write_to_copies(op: Any, /, **arguments: Any) -> Any:
    """What `WRITING_TO_COPIES` computes, by ordinary ops that need no strides."""
    for name in get_mutable_args(op)[0]:
        arguments[name] = tree_map_only(torch.Tensor, torch.clone, arguments[name])
    return auto_functionalized_dense(op, (), **arguments)


def compile_for_xla(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    return torch._dynamo.lookup_backend("openxla")(graph, inputs)


def leave_uncompiled(collector: Any, node: torch.fx.Node) -> None:
    """Have torch_xla run `node` at each call, between the compiled parts of its graph."""
    collector._unsupported_nodes.append(node)
