"""Turning a binding into a kernel for torch's dispatcher.

All the work on arguments happens once per signature and leaves a plan. A later call only builds
the signature, finds its plan and runs it.
"""

import dataclasses
import functools
import math
from bisect import bisect_left
from collections.abc import Callable, Collection
from typing import Any

import jax
import torch
from torch._ops import OpOverload

from torch_bridge import _dtypes, _runtime
from torch_bridge._cpu_check import check_on_cpu
from torch_bridge._splice import (
    Number,
    Operand,
    Splice,
    is_beyond_device,
    is_on_xla,
    scalar_on_device,
)

Kernel = Callable[..., Any]
# Takes a value for every parameter of the op's schema.
Plan = Callable[..., Any]
# Takes the same, and says whether a signature needs the fix. If not, torch_xla's kernel runs.
Condition = Callable[..., Any]

_MAX_PLANS = 1024
_SCALAR_TYPES = {"Tensor", "number", "float", "Optional[number]", "Optional[float]"}
# Between two of these the CPU accepts every scalar or none, so one check serves them all.
_LIMITS: list[float] = [2**7 - 1, 2**8 - 1, 2**15 - 1, 2**31 - 1]
_LIMITS += [torch.finfo(d).max for d in (torch.half, torch.bfloat16, torch.float, torch.double)]
_LIMITS += [*(-limit for limit in _LIMITS), -(2**7) - 1, -(2**15) - 1, -(2**31) - 1]
# 0 and 1 stand alone, so that a binding's `when` may ask for them.
_LIMITS = sorted([*_LIMITS, math.nextafter(0, -1), 0, math.nextafter(1, 0), 1])


def lowered_kernel(
    op: OpOverload, fn: Callable[..., Any], when: Condition | None, static: Collection[str]
) -> Kernel:
    """A kernel that splices in the JAX function `fn`.

    Tensors and scalars reach `fn` as tracers, except the scalars named in `static`.
    """
    traced = _traced_parameters(op, static)
    return _planning_kernel(op, traced, when, lambda _, v: _splice_plan(op.__name__, fn, v, traced))


def composed_kernel(op: OpOverload, fn: Callable[..., Any], when: Condition | None) -> Kernel:
    """A kernel that runs the torch function `fn`, with torch_xla's kernel as its first argument."""
    traced = _traced_parameters(op, ())
    return _planning_kernel(op, traced, when, lambda stock, _: functools.partial(fn, stock))


def spliced(fn: Callable[..., Any], static: Collection[int] = ()) -> Callable[..., Any]:
    """The JAX function `fn`, for use inside a composed kernel.

    Numbers are traced, except those at the positions in `static`.
    """
    plans: dict[Any, Plan] = {}

    def call(*values: Any) -> Any:
        traced = tuple(isinstance(v, Number) and i not in static for i, v in enumerate(values))
        key = _signature(values, traced, _runtime.element_type_reader())
        plan = plans.get(key)
        if plan is None:
            plan = _remember(plans, key, _splice_plan(fn.__name__.strip("<>"), fn, values, traced))
        return plan(*values)

    return call


def _stock_plan(op: OpOverload) -> Plan:
    """The kernel that `op` has on XLA now."""
    keys = torch.DispatchKeySet(torch.DispatchKey.XLA)
    call = functools.partial(torch.library.get_kernel(op, "XLA").call_boxed, keys)
    names = [argument.name for argument in op._schema.arguments if argument.kwarg_only]
    if not names:
        return call
    split = -len(names)
    return lambda *values: call(*values[:split], **dict(zip(names, values[split:], strict=True)))


def _planning_kernel(
    op: OpOverload,
    traced: tuple[bool, ...],
    when: Condition | None,
    make_plan: Callable[[Plan, tuple[Any, ...]], Plan],
) -> Kernel:
    parameters = [(a.name, a.default_value) for a in op._schema.arguments]
    defaults = tuple(default for _, default in parameters)
    element_type = _runtime.element_type_reader()
    stock = _stock_plan(op)
    plans: dict[Any, Plan] = {}

    def kernel(*args: Any, **kwargs: Any) -> Any:
        # The dispatcher leaves out arguments that have their default value.
        if kwargs:
            values = (*args, *[kwargs.get(*parameter) for parameter in parameters[len(args) :]])
        else:
            values = args + defaults[len(args) :]
        key = _signature(values, traced, element_type)
        plan = plans.get(key)
        if plan is None:
            _check_devices(op, values)
            if "backward" not in op.__name__:  # autograd passes what the forward op accepted
                check_on_cpu(op, args, kwargs)
            ours = (when is None or when(*values)) and _device_can_hold(values)
            plan = _remember(plans, key, make_plan(stock, values) if ours else stock)
        return plan(*values)

    return kernel


def _signature(
    values: tuple[Any, ...], traced: tuple[bool, ...], element_type: Callable[[torch.Tensor], str]
) -> tuple[Any, ...]:
    key: list[Any] = [torch.get_default_dtype()]
    for index, value in enumerate(values):
        if isinstance(value, torch.Tensor):
            stored = value.is_xla and element_type(value)  # type: ignore[attr-defined]
            key.append((value.shape, value.dtype, stored))
        elif type(value) is list:
            key.append(tuple(value))
        elif traced[index] and value is not None:
            key.append((type(value), bisect_left(_LIMITS, value.real)))
        else:
            key.append(value)
    return tuple(key)


def _remember(plans: dict[Any, Plan], key: Any, plan: Plan) -> Plan:
    if len(plans) >= _MAX_PLANS:
        plans.clear()
    plans[key] = plan
    return plan


def _splice_plan(
    name: str, fn: Callable[..., Any], values: tuple[Any, ...], traced: tuple[bool, ...]
) -> Plan:
    tensors = [i for i, v in enumerate(values) if is_on_xla(v)]
    operands = [Operand.of_tensor(values[i]) for i in tensors]
    dtypes = [v.dtype for v in values if isinstance(v, torch.Tensor)]
    scalars = []
    for index, value in enumerate(values):
        if isinstance(value, torch.Tensor):
            if not is_on_xla(value):
                operands.append(Operand.of_scalar(value.dtype, weak=False))
                scalars.append((index, value.dtype))
        elif traced[index] and value is not None:
            operands.append(Operand.of_scalar(_scalar_dtype(value, dtypes), weak=True))
            scalars.append((index, operands[-1].dtype))
    slots = (*tensors, *(index for index, _ in scalars))
    constants = tuple(None if i in slots else _constant(v) for i, v in enumerate(values))
    bound = _Bound(fn, constants, slots, torch.get_default_dtype())
    splice = Splice(name.replace(".", "_"), bound, operands)
    call, tree = splice.call, splice.tree
    single = jax.tree_util.treedef_is_leaf(tree)

    def plan(*values: Any) -> Any:
        inputs = [values[index] for index in tensors]
        for index, dtype in scalars:
            value = values[index]
            number = value.item() if isinstance(value, torch.Tensor) else value
            inputs.append(scalar_on_device(number, dtype, inputs[0].device, (name, index)))
        results = call(inputs)
        return results[0] if single else tree.unflatten(results)

    return plan


@dataclasses.dataclass(frozen=True)
class _Bound:
    """`fn` with its constant arguments filled in. Equal ones share a cached module."""

    fn: Callable[..., Any]
    constants: tuple[Any, ...]
    slots: tuple[int, ...]
    default_dtype: torch.dtype  # read by `fn` when it promotes integers

    def __call__(self, *arrays: jax.Array) -> Any:
        values = list(self.constants)
        for slot, array in zip(self.slots, arrays, strict=True):
            values[slot] = array
        return self.fn(*values)


def _constant(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return _dtypes.from_torch(value)
    return tuple(value) if isinstance(value, list) else value


def _scalar_dtype(value: Number, tensors: list[torch.dtype]) -> torch.dtype:
    """The dtype that the CPU gives `value` beside these tensors, never narrower than float32."""
    double = {torch.float64, torch.complex128} & {*tensors, torch.get_default_dtype()}
    if isinstance(value, complex):
        return torch.complex128 if double else torch.complex64
    if isinstance(value, float) or any(dtype.is_floating_point for dtype in tensors):
        return torch.float64 if double else torch.float32
    return torch.bool if isinstance(value, bool) else torch.int64


def _traced_parameters(op: OpOverload, static: Collection[str]) -> tuple[bool, ...]:
    """Which parameters can hold a scalar operand. A Python number can stand in for a Tensor."""
    return tuple(
        str(a.type) in _SCALAR_TYPES and a.name not in static for a in op._schema.arguments
    )


def _device_can_hold(values: tuple[Any, ...]) -> bool:
    return not any(is_beyond_device(v.dtype) for v in values if isinstance(v, torch.Tensor))


def _check_devices(op: OpOverload, values: tuple[Any, ...]) -> None:
    for parameter, value in zip(op._schema.arguments, values, strict=True):
        if isinstance(value, torch.Tensor) and not (
            is_on_xla(value) or (value.is_cpu and not value.ndim)
        ):
            raise RuntimeError(
                f"{op._schema.name} got XLA tensors, but `{parameter.name}` is on {value.device}. "
                "Move it with `.to(torch_xla.device())`."
            )
