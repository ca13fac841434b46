"""`.grad` has memory of its own.

Autograd keeps the gradient that reaches a leaf, without a copy, if it is laid out as the leaf is.
On the device all seem to be, even the one expanded number that `sum` hands back.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, Node
from torch.utils.hooks import RemovableHandle

from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._fixes.tensors import layout
from torch_bridge._graph.recordings import RecordedNode
from torch_bridge._runtime import targets, views, xla
from torch_bridge._runtime.dispatcher import never_compile

# Most weights get their gradients from these, and a hook for each would slow tracing.
_GIVING_NEW_TENSORS = {*views.LAYER_NODES, RecordedNode}


def _example(x: torch.Tensor) -> torch.Tensor | None:
    weight = x[3].clone().requires_grad_()
    for _ in range(2):
        weight.sum().backward()
    return weight.grad


own_gradient = Fix(
    "own_gradient",
    "`.grad` stays an expanded or shared view, so a write to it gives wrong values",
    dtypes=(torch.float32,),
    example=_example,
)


@own_gradient.wrap(targets.RUN_BACKWARD)
def _run_backward(stock: Kernel, roots: Any, *args: Any, **kwargs: Any) -> Any:
    """A rule for the `detach` that keeps a gradient would break `Tensor._make_subclass`."""
    hooks: list[RemovableHandle] = []
    try:
        if kwargs.get("accumulate_grad") and xla.is_started():
            with views.unseen_by_subclasses():
                hooks += [node.register_prehook(_laid_out) for node in _at_risk(roots)]
        return stock(roots, *args, **kwargs)
    finally:
        for hook in hooks:
            hook.remove()


def _laid_out(gradients: tuple[torch.Tensor | None]) -> tuple[torch.Tensor] | None:
    [gradient] = gradients
    if gradient is not None and layout.may_be_reordered(gradient):
        return (gradient.clone(),)
    return None


def _at_risk(roots: Iterable[Any]) -> set[Node]:
    """The nodes that may keep a view as a `.grad`, in a backward pass from `roots`."""
    found, seen = set(), set[Node | None]([None])
    edges: Any = [
        (root.node if isinstance(root, GradientEdge) else root.grad_fn, 0) for root in roots
    ]
    waiting: list[tuple[Any, bool]] = [(edges, False)]
    while waiting:
        edges, are_new = waiting.pop()
        for node, _ in edges:
            if type(node) is views.AccumulateGrad:
                leaf = node.variable
                if (not are_new or views.has_hooks(leaf)) and leaf.is_xla and leaf.grad is None:
                    found.add(node)
            elif node not in seen:
                seen.add(node)
                waiting.append((node.next_functions, type(node) in _GIVING_NEW_TENSORS))
    return found


never_compile(_run_backward)
never_compile(_laid_out)
