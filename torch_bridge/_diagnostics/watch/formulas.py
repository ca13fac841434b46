"""Hooks around the derivative formula of each op, which may itself be several ops."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torch_bridge._dispatch.patching import hooked
from torch_bridge._dispatch.stacks import Height
from torch_bridge._runtime import targets
from torch_bridge._runtime.dispatcher import dispatch_modes

Gradients = Sequence[torch.Tensor | None]


def around_formulas(
    mode: object, before: Callable[[], None], after: Callable[[Gradients], None]
) -> contextlib.ExitStack:
    """Hook the backward passes that start under the dispatch mode `mode`, for the span of a block.

    `after` gets what the formula gave. A formula may run a backward pass, as a checkpoint does.
    """

    def run_backward(stock: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as hooks:
            for node in _nodes(roots if mode in dispatch_modes() else ()):
                hooks.enter_context(node.register_prehook(lambda _: before()))
                hooks.enter_context(node.register_hook(lambda given, _: after(given)))
            return stock(roots, *args, **kwargs)

    return hooked(targets.RUN_BACKWARD, run_backward, Height.ABOVE_FIXES)


def _nodes(roots: Sequence[Any]) -> Iterator[torch.autograd.graph.Node]:
    """The nodes behind tensors or gradient edges, but for those that only fill in a `grad`."""
    todo: list[Any] = [getattr(r, "grad_fn", None) or getattr(r, "node", None) for r in roots]
    seen: set[Any] = {None}
    while todo:
        if (node := todo.pop()) not in seen:
            seen.add(node)
            if edges := node.next_functions:
                todo.extend(child for child, _ in edges)
                yield node
