"""torch's private API for the ops that programs and libraries define, by qualified name."""

import collections
from collections.abc import Callable
from typing import Any

import torch

# The namespaces of torch, torch_xla and this package, whose ops are written for their dispatch.
_BUILT_IN = frozenset(
    [
        "aten",
        "prim",
        "prims",
        "debugprims",
        "rngprims",
        "xla",
        "xla_ops",
        "c10d",
        "c10d_functional",
        "_c10d_functional",
        "_c10d_functional_autograd",
        "_dtensor",
        "fsdp",
        "symm_mem",
        "export",
        "flex_lib",
        "inductor",
        "_inductor_test",
        "_test",
        "mkl",
        "mkldnn",
        "mkldnn_prepacked",
        "onednn",
        "prepacked",
        "onnx",
        "onnx_symbolic",
        "profiler",
        "quantization",
        "quantized",
        "_quantized",
        "quantized_decomposed",
        "sparse",
        "static_runtime",
    ]
)
# Another thread may still be inside a kernel as it is removed.
_retired: collections.deque[Any] = collections.deque(maxlen=2**12)


def is_custom(name: str) -> bool:
    return name.partition("::")[0] not in _BUILT_IN


def custom_op_names() -> list[str]:
    return list(filter(is_custom, torch._C._dispatch_get_all_op_names()))


def qualified_name(library: torch.library.Library, op: Any) -> str:
    """The name of what `library.impl` takes for an op."""
    name = op.name() if isinstance(op, torch._ops.OpOverload) else str(op)
    return name if "::" in name else f"{library.ns}::{name}"


def schema_named(name: str) -> torch.FunctionSchema | None:
    """None if the op is TorchScript's alone, or is yet to be defined."""
    base, _, overload = name.partition(".")
    try:
        return torch._C._dispatch_find_schema_or_throw(base, overload).schema()
    except RuntimeError:
        return None


def has_own_kernel(name: str, *keys: str) -> bool:
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(name, key) for key in keys)


def has_python_kernel(name: str, key: str) -> bool:
    return f"{name.replace('::', '/')}/{key}" in torch.library._impls


def is_below_functionalization() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_excluded(torch.DispatchKey.Functionalize)


def register(name: str, key: str, kernel: Callable[..., Any]) -> Callable[[], None]:
    """Add `kernel`, which takes the dispatch keys first, and give a function that removes it.

    `torch.library` is not told, or it would refuse the op's owner a kernel at that key.
    """
    space, _, local = name.partition("::")
    library: Any = torch._C._dispatch_library("IMPL", space, "", __file__, 0)
    library.impl(local, key, kernel, True)
    _retired.append(torch.library.get_kernel(name, key))
    return library.reset
