"""Matching Python functions to the schemas of aten ops."""

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch_bridge._runtime.dispatcher import OpOverload, name_of, parameters_of

_signature = functools.cache(inspect.signature)  # a quarter of `enable()` would go to it
_SCALAR_TYPES = {"Tensor", "number", "float", "Optional[number]", "Optional[float]"}
# Integers that are quantities. The others are sizes, strides, axes and modes.
_QUANTITIES = {"padding_idx", "fill_value", "divisor_override", "decimals"}
# Each of these has a formula of its own for a few values, and one for the rest.
_ORDERS, _SPECIAL_ORDERS = {"p", "norm_type", "n"}, (0, 1, 2, math.inf, -math.inf)
_INDICES = {"index", "indices", "offsets", "sorter", "condition", "mask"}


def names_of(op: OpOverload) -> list[str]:
    return [parameter.name for parameter in parameters_of(op)]


def is_index(op: OpOverload, name: str) -> bool:
    """Whether the argument for the parameter `name` chooses elements, and is not computed with."""
    is_label = name == "target" and "nll_loss" in op.__name__
    return op.namespace == "aten" and (name in _INDICES or is_label)


def begins_with_two_tensors(op: OpOverload) -> bool:
    return [str(parameter.type) for parameter in parameters_of(op)[:2]] == ["Tensor", "Tensor"]


def leading_parameters(fn: Callable[..., Any]) -> list[str]:
    """The parameters that `fn` has before its op's: the op, the kernel beneath, the keys."""
    names = _signature(fn).parameters
    return list(itertools.takewhile(("op", "stock", "keys").__contains__, names))


def check_function(op: OpOverload, fn: Callable[..., Any]) -> None:
    """Raise unless `fn` takes the parameters of `op`, in order, after its leading ones.

    The names must be the schema's, give or take an underscore at either end. Positional-only
    parameters may have any name, for a function that serves overloads whose names differ.
    """
    signature, names, leading = _signature(fn), names_of(op), len(leading_parameters(fn))
    problem = f"{fn.__name__}{signature} must take the parameters of {op}: {', '.join(names)}"
    try:
        signature.bind(*[None] * (leading + len(names)))
    except TypeError:
        raise TypeError(problem) from None
    for parameter, name in zip(list(signature.parameters.values())[leading:], names, strict=False):
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and parameter.name.strip("_") != name:
            raise TypeError(problem)


def check_names(op: OpOverload, names: Collection[str]) -> None:
    if unknown := set(names) - set(names_of(op)):
        raise TypeError(f"{op} has no {min(unknown)!r}; it has {', '.join(names_of(op))}")


def arguments_for(op: OpOverload, condition: Callable[..., Any]) -> list[int]:
    """The positions, in the schema of `op`, of the arguments that `condition` asks for.

    It asks by name, or for the first ones with positional-only parameters, or for all with `*`.
    """
    names, positions = names_of(op), list[int]()
    for parameter in _signature(condition).parameters.values():
        if parameter.kind is parameter.VAR_POSITIONAL:
            positions += range(len(positions), len(names))
        elif parameter.kind is parameter.POSITIONAL_ONLY:
            positions.append(len(positions))
        else:
            check_names(op, [parameter.name])
            positions.append(names.index(parameter.name))
    return positions


def traced_parameters(op: OpOverload, static: Collection[str]) -> list[type | None]:
    """For each parameter that can hold a scalar operand, `int`, or `object` for any number.

    A Python number can stand in for a Tensor.
    """

    def kind(parameter: Any) -> type | None:
        if str(parameter.type) in _SCALAR_TYPES or (parameter.name, name_of(op)) == (
            "n",
            "polygamma",
        ):
            return object
        return int if parameter.name in _QUANTITIES else None

    return [None if p.name in static else kind(p) for p in parameters_of(op)]


def traced_in(op: OpOverload, static: Collection[str], values: Sequence[Any]) -> list[type | None]:
    """`traced_parameters` for one call, in which an order that is special is a constant."""
    pairs = zip(names_of(op), values, strict=True)
    special = [
        n for n, v in pairs if n in _ORDERS and isinstance(v, int | float) and v in _SPECIAL_ORDERS
    ]
    if name_of(op) == "threshold_backward" and values[-1] == 0:  # every `relu` has this gradient
        special.append("threshold")
    return traced_parameters(op, [*static, *special])


def with_defaults(op: OpOverload) -> Callable[[tuple[Any, ...], dict[str, Any]], tuple[Any, ...]]:
    """A function from the dispatcher's arguments, which leave defaults out, to one for each."""
    by_name = {p.name: p.default_value for p in parameters_of(op)}
    defaults = tuple(by_name.values())

    def complete(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        return args + (tuple((by_name | kwargs).values()) if kwargs else defaults)[len(args) :]

    return complete


def by_position(op: OpOverload, call: Callable[..., Any], leading: int = 0) -> Callable[..., Any]:
    """`call`, taking the keyword-only parameters of `op` by position too."""
    keywords: Sequence[str] = [p.name for p in parameters_of(op) if p.kwarg_only]
    if not keywords:
        return call
    split = leading + len(parameters_of(op)) - len(keywords)
    return lambda *values: call(
        *values[:split], **dict(zip(keywords, values[split:], strict=False))
    )


@functools.cache
def positional(op: OpOverload) -> Callable[..., Any]:
    """`op` itself, from the top of the dispatcher, taking what a rule takes."""
    return by_position(op, op)
