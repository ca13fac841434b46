"""One node of the graph in place of an optimizer's loop over a group of parameters."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

from torch_bridge._dispatch.dtypes import FLOATS
from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._fixes.training import optimizer_rules as rules
from torch_bridge._fixes.training.optimizer_rules import Columns
from torch_bridge._fixes.training.optimizers import keep_buffers
from torch_bridge._graph import groups
from torch_bridge._graph.groups import Tensors
from torch_bridge._graph.parameter_groups import Step, move_to_host, shares_memory, take
from torch_bridge._graph.splice import is_downcasting, is_on_xla
from torch_bridge._runtime import targets, xla
from torch_bridge._runtime.mutation import count_step

_LOOPS = targets.OPTIMIZER_LOOPS
# The rules that can do with counts that only the device knows, as under `capturable=True`.
_COUNT_ON_DEVICE = (rules.adam_step, rules.rmsprop_step)


def _traces_as_one_node(kind: Any, x: torch.Tensor) -> tuple[torch.Tensor, bool]:
    weight = x[3].clone().requires_grad_()
    weight.grad = x[2].clone()
    kind([weight], lr=0.5).step()
    return weight.detach(), not is_on_xla(x) or "xla_ops::fused_" in xla.graph_text([weight])


adam = Fix(
    "adam",
    "traces some ten ops for each parameter of a plain Adam or AdamW, which is slow",
    dtypes=FLOATS,
    example=functools.partial(_traces_as_one_node, torch.optim.AdamW),
)
optimizer_loops = Fix(
    "optimizer_loops",
    "traces ops for each parameter of SGD, RMSprop, Adagrad, Adadelta, Adamax, NAdam and RAdam, "
    "which is slow",
    dtypes=FLOATS,
    example=functools.partial(_traces_as_one_node, torch.optim.SGD),
)
adam.wrap(targets.COMPUTE)(keep_buffers)
optimizer_loops.wrap(targets.COMPUTE)(keep_buffers)


@adam.wrap(*_LOOPS["adam"])
def _adam(stock: Kernel, *lists: Any, **options: Any) -> None:
    columns = [*lists[: 5 if options["amsgrad"] else 4]]
    _step(rules.adam_step, columns, stock, lists, options)


@optimizer_loops.wrap(*_LOOPS["rmsprop"])
def _rmsprop(stock: Kernel, *lists: Any, **options: Any) -> None:
    used = [True, True, True, options["centered"], options["momentum"] > 0]
    _step(rules.rmsprop_step, [*itertools.compress(lists, used)], stock, lists, options)


@optimizer_loops.wrap(*_LOOPS["adagrad"])
def _adagrad(stock: Kernel, *lists: Any, **options: Any) -> None:
    _step(rules.adagrad_step, [*lists[:-1]], stock, lists, options)


@optimizer_loops.wrap(*_LOOPS["adadelta"])
def _adadelta(stock: Kernel, *lists: Any, **options: Any) -> None:
    _step(rules.adadelta_step, [*lists[:-1]], stock, lists, options)


@optimizer_loops.wrap(*_LOOPS["adamax"])
def _adamax(stock: Kernel, *lists: Any, **options: Any) -> None:
    _step(rules.adamax_step, [*lists[:-1]], stock, lists, options)


@optimizer_loops.wrap(*_LOOPS["radam"])
def _radam(stock: Kernel, *lists: Any, **options: Any) -> None:
    _step(rules.radam_step, [*lists[:-1]], stock, lists, options)


@optimizer_loops.wrap(*_LOOPS["nadam"])
def _nadam(stock: Kernel, *lists: Any, **options: Any) -> None:
    *columns, products, _ = lists

    def make(*args: Any, **kwargs: Any) -> Step:
        move_to_host(products)  # `load_state_dict` puts them beside the parameters
        return rules.nadam_step(*args, products=products, **kwargs)

    _step(make, columns, stock, lists, options)


def _step(
    make: Callable[..., Step],
    columns: Columns,
    stock: Kernel,
    lists: tuple[Any, ...],
    options: dict[str, Any],
) -> None:
    counts, on_device = lists[-1], options.get("capturable", False)
    if not (
        _is_served(columns, options)
        and len(counts) == len(columns[0])
        and groups.are_apart(counts)
        and (not on_device or _can_count_on_device(make, columns, counts))
    ):
        return stock(*lists, **options)
    if not on_device:
        move_to_host(counts)  # where `map_location` has taken them away
        count_step(counts)
    step = make(columns, counts, decoupled=options.get("decoupled_weight_decay"), **options)
    return _take(step, options["maximize"])


def _can_count_on_device(make: Callable[..., Step], columns: Columns, counts: Tensors) -> bool:
    together = groups.are_plain([columns[0][0], *counts])
    return make in _COUNT_ON_DEVICE and together and not is_downcasting()


@optimizer_loops.wrap(_LOOPS["sgd"][1])
def _sgd_foreach(stock: Kernel, *lists: Any, **options: Any) -> None:
    """With Nesterov's momentum, this loop of torch's writes to the gradients."""
    (stock if options["nesterov"] else functools.partial(_sgd, stock))(*lists, **options)


@optimizer_loops.wrap(_LOOPS["sgd"][0])
def _sgd(stock: Kernel, *lists: Any, **options: Any) -> None:
    params, grads, velocities = lists
    if torch.compiler.is_compiling():
        return stock(*lists, **options)
    new = [velocity is None for velocity in velocities] if options["momentum"] else []
    columns = [params, grads, *([velocities] if new and not any(new) else [])]
    if any(new) != all(new or [False]) or not _is_served(columns, options):
        return stock(*lists, **options)
    if any(new):
        velocities[:] = [grad.clone() for grad in grads]
        columns.append(velocities)
    return _take(rules.sgd_step(columns, is_first_step=any(new), **options), options["maximize"])


def _is_served(columns: Columns, options: dict[str, Any]) -> bool:
    """Whether the node would do all that the loop does. Only the learning rate may be a tensor."""
    if torch.compiler.is_compiling() or not (columns[0] and is_on_xla(columns[0][0])):
        return False
    tensors = [*itertools.chain(*columns)]
    if is_on_xla(lr := options["lr"]):
        tensors.append(lr)
    if (
        torch.is_grad_enabled()
        or options.get("differentiable")
        or any(isinstance(v, torch.Tensor) for name, v in options.items() if name != "lr")
        or not groups.are_plain(tensors)
    ):
        return False
    first, *others = ([(x.shape, x.dtype) for x in column] for column in columns)
    return all(other == first for other in others) and not shares_memory(columns)


def _take(step: Step, maximize: bool) -> None:
    take(step, maximize=maximize, fused=False, counting=True)
    params, _, *state = step.columns
    torch.autograd.graph.increment_version([*itertools.chain(params, *state)])
