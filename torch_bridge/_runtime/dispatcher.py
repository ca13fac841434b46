"""torch's private API, under names that say what we use it for."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch._ops import OpOverload
from torch._prims_common import (
    ELEMENTWISE_TYPE_PROMOTION_KIND,
    canonicalize_dims,
    elementwise_dtypes,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack as dispatch_modes
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_leaves, tree_map, tree_map_only

__all__ = [
    "OpOverload",
    "TorchDispatchMode",
    "canonicalize_dims",
    "dispatch_modes",
    "keystr",
    "tree_flatten_with_path",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "without_dispatch_modes",
]

# `torch.DispatchKey` lacks some, such as AutocastXLA.
key_named: Callable[[str], Any] = torch._C._parse_dispatch_key
is_functional = torch._is_functional_tensor
is_functional_base = torch._is_functional_tensor_base
to_functional = torch._to_functional_tensor
from_functional = torch._from_functional_tensor
current_autograd_node = torch._C._current_autograd_node
next_autograd_number = torch.autograd._get_sequence_nr
autograd_number_of = operator.methodcaller("_sequence_nr")
name_of = operator.attrgetter("_opname")
overload_of = operator.attrgetter("_overloadname")
schema_of = operator.attrgetter("_schema")
run_backward = torch.autograd.graph._engine_run_backward
backward_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
has_kernel = torch._C._dispatch_has_computed_kernel_for_dispatch_key


def parameters_of(op: OpOverload) -> list[torch.Argument]:
    return op._schema.arguments


def base_of(view: torch.Tensor) -> torch.Tensor | None:
    return view._base


def promoted_dtype(*operands: torch.Tensor | complex, inexact: bool) -> torch.dtype:
    """The dtype of an elementwise op's result. With `inexact`, integers give the default float."""
    kinds = ELEMENTWISE_TYPE_PROMOTION_KIND
    kind = kinds.INT_TO_FLOAT if inexact else kinds.DEFAULT
    return elementwise_dtypes(*operands, type_promotion_kind=kind)[1]


def remove_kernels(library: torch.library.Library) -> None:
    library._destroy()


def serving_sparse_xla(fn: Callable[..., Any]) -> contextlib.ExitStack:
    """Make ops call `fn(op, ...)` for this backend, whose name torch cannot parse, until closed."""
    library, undo = torch.library.Library("_", "IMPL"), contextlib.ExitStack()
    library.m.fallback(torch.DispatchKey.SparseXLA, fn, False)  # type: ignore[union-attr]
    undo.callback(remove_kernels, library)
    return undo


def never_compile(fn: Callable[..., Any]) -> None:
    """Keep torch.compile from tracing `fn`, and what it calls, at no cost to each call."""
    set_code_exec_strategy(fn.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))


def is_tracing_without_data() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def dispatch_key(key: torch.DispatchKey, *, on: bool) -> contextlib.AbstractContextManager[Any]:
    """Let this thread's ops reach `key`, or pass over it, for the span of a block."""
    return torch._C._SetExcludeDispatchKeyGuard(key, not on)


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Keep the block's ops from every mode and transform that the program has entered."""
    with without_dispatch_modes(), torch._C._DisableFuncTorch(), torch._C.DisableTorchFunction():
        yield


def clone_unseen(x: torch.Tensor) -> torch.Tensor:
    with unseen():
        return x.clone()


def op_named(qualified: str) -> OpOverload:
    """The overload with a name such as "aten::add.Tensor" or "torchvision::nms"."""
    space, _, full_name = qualified.partition("::")
    name, _, overload = full_name.partition(".")
    return getattr(getattr(getattr(torch.ops, space), name), overload or "default")


def ops_with_kernel(key: str) -> list[OpOverload]:
    """The aten ops that have a kernel of their own at the dispatch key `key`."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    return [op_named(name) for name in names if name.startswith("aten::")]


def without_autocast(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, for use in a kernel. Autocast has had its say on the op, and has none on its parts."""
    key, is_on = key_named("AutocastXLA"), torch._C._is_any_autocast_enabled

    def uncast(*values: Any) -> Any:
        if not is_on():
            return fn(*values)
        with dispatch_key(key, on=False):
            return fn(*values)

    return uncast


def with_views(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Let `fn` take views, and write in place, inside an XLA kernel.

    torch_xla leaves both to functionalization, which is off by the time a kernel runs.
    """

    def wrapped(tensor: torch.Tensor) -> torch.Tensor:
        return to_functional(tensor) if tensor.device.type == "xla" else tensor

    def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
        if not is_functional(tensor):
            return tensor
        torch._sync(tensor)
        return from_functional(tensor)

    @functools.wraps(fn)
    def functionalized(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map_only(torch.Tensor, wrapped, (args, kwargs))
        with dispatch_key(torch.DispatchKey.Functionalize, on=True):
            return tree_map_only(torch.Tensor, unwrapped, fn(*args, **kwargs))

    return functionalized
