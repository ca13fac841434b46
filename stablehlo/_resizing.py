"""The module that a function has at new sizes, from the one that it had at others.

Lowering and conversion take three times as long as tracing. If two traces differ only in the sizes
of their axes, and hold only ops that lower alike at any size, their modules differ only in those.
"""

import functools
import re
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

_SIZE_BLIND = frozenset(
    """
    abs add add_any and argmax argmin atan2 bitcast_convert_type broadcast_in_dim ceil clamp complex
    concatenate conj convert_element_type copy cos custom_jvp_call div dot_general eq erf exp exp2
    expm1 floor ge gt imag integer_pow iota is_finite le log log1p logistic lt max min mul ne neg
    not optimization_barrier or pad pow real reduce_and reduce_max reduce_min reduce_or
    reduce_precision reduce_prod reduce_sum rem reshape rev round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin slice sqrt square squeeze stack
    stop_gradient sub tanh transpose xor
    """.split()  # noqa: SIM905
)
# JAX joins more than this in groups, whose sizes are not in the trace.
_MOST_JOINED_AT_ONCE = 16
# These repeat the shape of the result.
_SHAPE_PARAMETERS = ("shape", "new_sizes")
_TENSOR_SIZES = re.compile(r"(?<=tensor<)(?:\d+x)+")


class Outline(NamedTuple):
    """A trace, with a number in the place of each size above 1, and the size for each number."""

    key: Hashable
    sizes: tuple[int, ...]


class _Unfit(Exception):
    pass


def outline(closed_jaxpr: Any) -> Outline | None:
    """None if more than the sizes in its module may depend on the sizes in the trace."""
    numbers: dict[int, int] = {}

    def of_type(aval: Any) -> Hashable:
        is_array = isinstance(getattr(aval, "dtype", None), np.dtype)
        if not (is_array and all(type(n) is int for n in aval.shape)):
            raise _Unfit
        shape = (n if n < 2 else numbers.setdefault(n, len(numbers) + 2) for n in aval.shape)
        return aval.dtype, aval.weak_type, *shape

    def of_jaxpr(closed: Any) -> Hashable:
        names: dict[Any, int] = {}

        def define(variable: Any) -> Hashable:
            names[variable] = len(names)
            return of_type(variable.aval)

        def use(atom: Any) -> Hashable:
            if not hasattr(atom, "val"):
                return names[atom]
            if atom.aval.shape:
                raise _Unfit
            return of_type(atom.aval), np.asarray(atom.val).tobytes()

        def of_equation(eqn: Any) -> Hashable:
            if (name := eqn.primitive.name) not in _SIZE_BLIND:
                raise _Unfit
            if name in ("concatenate", "stack") and len(eqn.invars) > _MOST_JOINED_AT_ONCE:
                raise _Unfit
            if name == "custom_jvp_call":
                options = of_jaxpr(eqn.params["call_jaxpr"])
            else:
                options = tuple(p for p in eqn.params.items() if p[0] not in _SHAPE_PARAMETERS)
            inputs, outputs = tuple(map(use, eqn.invars)), tuple(map(define, eqn.outvars))
            return eqn.primitive, options, eqn.ctx, inputs, outputs

        if closed.consts:
            raise _Unfit
        inputs = tuple(map(define, closed.jaxpr.invars))
        return inputs, tuple(map(of_equation, closed.eqns)), tuple(map(use, closed.jaxpr.outvars))

    try:
        return Outline(of_jaxpr(closed_jaxpr), tuple(numbers))
    except _Unfit:
        return None


def resized_text(text: str, sizes: Mapping[int, int]) -> str:
    @functools.cache
    def resized(shape: str) -> str:
        return "".join(f"{sizes.get(int(n), n)}x" for n in shape.split("x")[:-1])

    return _TENSOR_SIZES.sub(lambda found: resized(found[0]), text)
