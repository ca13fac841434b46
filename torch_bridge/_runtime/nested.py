"""torch's private API for jagged tensors."""

import operator

import torch
from torch._dynamo.exc import unimplemented_v2
from torch._guards import CompileContext
from torch.nested._internal import nested_tensor
from torch.nested._internal.nested_tensor import NestedTensor
from torch.nested._internal.nested_tensor import _nt_view_dummy as view_dummy
from torch.nested._internal.ops import JAGGED_OPS_TABLE

__all__ = ["JAGGED_OPS_TABLE", "NestedTensor", "view_dummy"]

# What `NestedTensor.__torch_function__` tries first, and what `__torch_dispatch__` looks up.
TORCH_FUNCTION = "torch.nested._internal.ops.jagged_torch_function"
LOOKUP = "torch.nested._internal.ops.lookup_jagged"

stored_values = operator.attrgetter("_values")  # unlike `values()`, this is no op
ragged_dim = operator.attrgetter("_ragged_idx")
known_longest = operator.attrgetter("_maybe_max_seqlen")
cached_extents = operator.attrgetter("_min_seqlen_tensor", "_max_seqlen_tensor")
nested_view_from_jagged = torch._nested_view_from_jagged
nested_from_padded_tensor = torch._nested_from_padded_tensor
with_torch_function = torch._C._EnableTorchFunction
without_subclass_functions = torch._C.DisableTorchFunctionSubclass


def share_ragged_size(copy: torch.Tensor, original: torch.Tensor) -> None:
    nested_tensor._tensor_symint_registry[copy] = nested_tensor.get_tensor_symint(original)


def break_graph_if_compiling() -> None:
    if CompileContext.try_get() is not None:
        unimplemented_v2(
            gb_type="Jagged tensor on an XLA device",
            context="",
            explanation="The openxla backend cannot take a ragged size as an input.",
            hints=["Pass values and offsets to the jagged functions in torch_bridge.ops instead."],
        )
