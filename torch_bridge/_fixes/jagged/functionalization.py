"""Keeping functionalization on for the values of a jagged tensor, and away from the tensor itself.

Every XLA tensor sits in a functional wrapper. An op that gets one wraps its results too, and a
wrapped jagged tensor is unusable.
"""

from collections.abc import Callable
from typing import Any

import torch

from torch_bridge._runtime.dispatcher import (
    dispatch_key,
    from_functional,
    is_functional,
    to_functional,
    tree_map_only,
)
from torch_bridge._runtime.nested import (
    NestedTensor,
    with_torch_function,
)


def unwrapped(arguments: Any) -> Any:
    """`arguments` with each dense tensor out of its wrapper. Gradients still reach it."""
    return tree_map_only(_is_wrapped, _Unwrap.apply, arguments)


@torch.compiler.disable
def functionalized(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `fn` with functionalization on, which torch turns off for `__torch_dispatch__`."""
    with (
        dispatch_key(torch.DispatchKey.Functionalize, on=True),
        with_torch_function(),  # `fn` may itself mix jagged and dense operands
    ):
        args, kwargs = tree_map_only(torch.Tensor, _wrapped, (args, kwargs))
        return fn(*args, **kwargs)


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        # The clone leaves `tensor` its own contents, and costs nothing in a lazy graph.
        return from_functional(tensor.clone())

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        return _wrapped(grad)


def _is_wrapped(argument: Any) -> bool:
    dense = isinstance(argument, torch.Tensor) and not isinstance(argument, NestedTensor)
    return dense and is_functional(argument)


def _wrapped(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, NestedTensor) or tensor.device.type != "xla" or _is_wrapped(tensor):
        return tensor
    return to_functional(tensor)
