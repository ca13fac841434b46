"""Running each graph's own program, in lazy mode, in eager mode and under torch.compile."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._dispatch.kernels import ruled
from torch_bridge._dispatch.stacks import Height, lock
from torch_bridge._graph.markers import marked, marked_step, with_marked_result
from torch_bridge._graph.scalars import forget_if_full
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import state, targets, xla
from torch_bridge._runtime.dispatcher import OpOverload, ops_with_kernel, parameters_of, tree_leaves

Tensors = Sequence[torch.Tensor]


class _EagerRules:
    """Put in place when eager mode first comes on, so that other programs pay nothing for them."""

    def __init__(self) -> None:
        self._rules: contextlib.ExitStack | None = None

    def follow_mode(self) -> "_EagerRules":
        with lock:
            if self._rules is None and xla.is_eager():
                ops = filter(_can_repeat_operands_in_two_ways, ops_with_kernel("XLA"))
                self._rules = ruled(ops, "XLA", _run_eagerly, Height.BENEATH_FIXES)
        return self

    def close(self) -> None:
        with lock:
            if self._rules is not None:
                self._rules.close()
            self._rules = None


_eager_rules = _EagerRules()


def _example(x: torch.Tensor) -> list[torch.Tensor]:
    results = []
    for last in (0, 1):
        rows = [-row.cpu().to(x.device) for row in x[2:]]
        results.append(torch.cat([*rows, rows[last]]))
        if is_on_xla(x):
            xla.torch_xla().sync()
    return results


graph_identity = Fix(
    "graph_identity",
    "runs the program of an earlier graph with the same ops, wired differently; `torch.compile` "
    "takes inputs that share a buffer on its first call for one",
    guard=True,
    dtypes=(torch.float32,),
    example=_example,
    while_on=lambda: contextlib.closing(_eager_rules.follow_mode()),
)


@graph_identity.wrap(targets.STEP_MARKER, targets.COMPUTE_LIVE)
def _compute_all(stock: Kernel, device: str = "", *args: Any, **kwargs: Any) -> None:
    forget_if_full()
    with marked_step(xla.device_named(device)):
        stock(device, *args, **kwargs)


@graph_identity.wrap(targets.COMPUTE)
def _compute_some(stock: Kernel, tensors: Tensors, *args: Any, **kwargs: Any) -> None:
    with marked(tensors) as markers:
        stock([*tensors, *markers], *args, **kwargs)


@graph_identity.wrap(targets.TO_HOST)
def _read(stock: Kernel, tensors: Tensors) -> list[torch.Tensor]:
    with marked(tensors) as markers:
        return stock([*tensors, *markers])[: len(tensors)]


@graph_identity.wrap(targets.LOCAL_SHARDS, targets.SHARD_PLACES)
def _read_shards(stock: Kernel, tensors: Tensors) -> Any:
    for tensor in xla.pending(list(tensors)):
        xla.compute([tensor], wait=True)
    return stock(tensors)


@graph_identity.wrap(targets.GRAPH_HASH, targets.COMPILE_AHEAD)
def _compile_ahead(stock: Kernel, tensors: Tensors, *args: Any, **kwargs: Any) -> Any:
    """torch.compile stores a program under its hash, and later runs it by that hash."""
    return stock(with_marked_result(tensors), *args, **kwargs)


@graph_identity.wrap(targets.TRACE_COMPILED)
def _trace_with_distinct_inputs(stock: Kernel, module: Any, traced: dict[Any, Any]) -> Any:
    """torch_xla tells a graph's inputs from each other, and from its constants, by their buffers.

    Equal numbers share a buffer, as do aliases, so we trace with stand-ins for those.
    """
    given, seen = module.xla_args, set[int]()
    xla.compute_all()
    module.xla_args = [_with_own_buffer(x, seen) if is_on_xla(x) else x for x in given]
    try:
        found = stock(module, traced)
    finally:
        module.xla_args = given
    # Later calls are traced again unless their inputs are sharded as the first entry says.
    for_given = (xla.shardings_of(list(filter(is_on_xla, given))), *found[1:])
    traced.update({key: for_given for key, entry in traced.items() if entry is found})
    return for_given


def _with_own_buffer(x: torch.Tensor, seen: set[int]) -> torch.Tensor:
    if not x.ndim:
        return xla.upload(x.detach().cpu(), x.device).requires_grad_(x.requires_grad)
    if (buffer := xla.buffer_of(x)) in seen:
        return x.clone()
    seen.add(buffer)
    known = xla.known_by_its_buffer(x)
    return x if known is x else known.requires_grad_(x.requires_grad)


@graph_identity.wrap(targets.SET_EAGER_MODE)
def _switch_mode(stock: Kernel, is_eager: bool) -> None:
    if is_eager and not xla.is_eager() and state.devices_are_chosen():
        with marked_step(xla.device()) as markers:
            if markers:  # or the first eager op would compute that graph from C++, unmarked
                markers.clear()
                xla.compute_all()
    stock(is_eager)
    _eager_rules.follow_mode()


def _can_repeat_operands_in_two_ways(op: OpOverload) -> bool:
    kinds = [str(parameter.type) for parameter in parameters_of(op)]
    return sum(("Tensor" in kind) * (3 if "List" in kind else 1) for kind in kinds) >= 3


def _run_eagerly(_op: OpOverload, stock: Kernel, *values: Any) -> Any:
    """Eager mode runs an op from C++, where no marker can join it."""
    operands = list(filter(is_on_xla, tree_leaves(values))) if xla.is_eager() else []
    if len(operands) < 3 or len(set(map(xla.identity_of, operands))) == len(operands):
        return stock(*values)
    with xla.lazily():
        result = stock(*values)
    xla.compute(xla.pending([*filter(is_on_xla, tree_leaves(result)), *operands]))
    return result
