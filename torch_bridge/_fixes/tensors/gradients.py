"""`.grad` has memory of its own.

Autograd keeps the gradient that reaches a leaf, without a copy, if it is laid out as the leaf is.
On the device all seem to be, even the one expanded number that `sum` hands back.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, Node

from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._fixes.tensors import layout
from torch_bridge._runtime import targets, views, xla
from torch_bridge._runtime.dispatcher import never_compile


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
    hooks = []
    try:
        if kwargs.get("accumulate_grad") and xla.is_started():
            with views.unseen_by_subclasses():
                for node in _accumulators(roots):
                    leaf = node.variable  # type: ignore[attr-defined]
                    if leaf.is_xla and leaf.grad is None:
                        hooks.append(node.register_prehook(_laid_out))
        return stock(roots, *args, **kwargs)
    finally:
        for hook in hooks:
            hook.remove()


def _laid_out(gradients: tuple[torch.Tensor | None]) -> tuple[torch.Tensor] | None:
    [gradient] = gradients
    if gradient is not None and layout.may_be_reordered(gradient):
        return (gradient.clone(),)
    return None


def _accumulators(roots: Iterable[Any]) -> Iterator[Node]:
    """The nodes that write a `.grad` in a backward pass from `roots`."""
    waiting = [root.node if isinstance(root, GradientEdge) else root.grad_fn for root in roots]
    seen: set[Node | None] = {None}
    while waiting:
        node = waiting.pop()
        if node not in seen:
            seen.add(node)
            if type(node) is views.AccumulateGrad:
                yield node
            else:
                waiting += [edge[0] for edge in node.next_functions]


never_compile(_run_backward)
never_compile(_laid_out)
