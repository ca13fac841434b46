"""Calling a JAX function on tensors, numbers and options, at little cost per call.

All the work on arguments happens once per signature and leaves a plan. A later call only builds
the signature, finds its plan and runs it.
"""

import inspect
import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import jax
import torch

from torch_bridge._graph.scalars import Number, scalar_dtype, scalar_on_device
from torch_bridge._graph.splice import Operand, OwnBound, Splice, is_on_xla
from torch_bridge._runtime import xla

# Takes every argument, by position.
Plan = Callable[..., Any]
Kept = TypeVar("Kept")

# Between two of these the CPU accepts every scalar or none, so one check serves them all.
_LIMITS: list[float] = [2**7 - 1, 2**8 - 1, 2**15 - 1, 2**31 - 1, 2**63 - 1]
_LIMITS += [torch.finfo(d).max for d in (torch.half, torch.bfloat16, torch.float, torch.double)]
_LIMITS += [*(-limit for limit in _LIMITS), -(2**7) - 1, -(2**15) - 1, -(2**31) - 1]
# 0, 1 and 2 stand alone, so that a plan may be for one of them.
_LIMITS = sorted([*_LIMITS, 0, 1, 2, *(math.nextafter(alone, -1) for alone in (0, 1, 2))])


def spliced(fn: Callable[..., Any], static: Collection[str] = ()) -> Callable[..., Any]:
    """The JAX function `fn` on XLA tensors, with no autograd: for use inside a kernel.

    Numbers are traced, except those for the parameters named in `static`.
    """
    plans: dict[Any, Plan] = {}
    name = fn.__name__.strip("<>_")
    constant = {list(inspect.signature(fn).parameters).index(parameter) for parameter in static}

    def call(*values: Any) -> Any:
        traced = [isinstance(v, Number) and i not in constant for i, v in enumerate(values)]
        key = signature(values, traced, xla.element_type_reader())
        plan = plans.get(key) or remember(plans, key, splice_plan(name, fn, values, traced))
        return plan(*values)

    return call


def signature(
    values: Sequence[Any], traced: Sequence[object], element_type: Callable[[torch.Tensor], str]
) -> tuple[Any, ...]:
    """All that a plan may depend on."""
    key: list[Any] = [torch.get_default_dtype()]
    for index, value in enumerate(values):
        if isinstance(value, torch.Tensor):
            stored = value.is_xla and element_type(value)  # type: ignore[attr-defined]
            key.append((value.shape, value.dtype, stored))
        elif type(value) is list:
            key.append(tuple(value))
        elif traced[index] and value is not None:
            key.append((type(value), bisect_left(_LIMITS, value.real) if value == value else None))
        else:
            key.append(value)
    return tuple(key)


def remember(plans: dict[Any, Kept], key: Any, plan: Kept, most: int = 2**16) -> Kept:
    if len(plans) >= most:
        plans.pop(next(iter(plans)), None)
    plans[key] = plan
    return plan


def splice_plan(
    name: str, fn: Callable[..., Any], values: Sequence[Any], traced: Sequence[object]
) -> Plan:
    """Lower `fn` for `values`. Tensors, and the numbers that are `traced`, reach it as arrays."""
    tensors = [i for i, v in enumerate(values) if is_on_xla(v)]
    operands = [Operand.of_tensor(values[i]) for i in tensors]
    beside = [v.dtype for v in values if isinstance(v, torch.Tensor)]
    from_host = []
    for index, value in enumerate(values):
        if isinstance(value, torch.Tensor):
            if not is_on_xla(value):
                declared = Operand.of_scalar(value.dtype, weak=False)
                operands.append(declared._replace(shape=tuple(value.shape)))
                from_host.append((index, value.dtype))
        elif traced[index] and value is not None:
            dtype = torch.int64 if traced[index] is int else scalar_dtype(value, beside)
            operands.append(Operand.of_scalar(dtype, weak=True))
            from_host.append((index, dtype))
    bound = OwnBound.of(fn, values, [*tensors, *(index for index, _ in from_host)])
    splice = Splice(name.replace(".", "_"), bound, operands)
    call, tree = splice.call, splice.tree
    single = jax.tree_util.treedef_is_leaf(tree)

    def plan(*values: Any) -> Any:
        inputs = [values[index] for index in tensors]
        for index, dtype in from_host:
            value, device = values[index], inputs[0].device
            if isinstance(value, torch.Tensor):
                if value.ndim:
                    inputs.append(xla.upload(value.detach().resolve_conj(), device))
                    continue
                value = value.item()
            inputs.append(scalar_on_device(value, dtype, device, (name, index)))
        results = call(inputs)
        return results[0] if single else tree.unflatten(results)

    return plan
