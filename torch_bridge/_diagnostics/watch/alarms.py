"""What `watch_nonfinite` takes for an alarm, and the graph nodes that record one."""

import functools
import operator
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any, Generic, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array

from torch_bridge._graph.plans import spliced

NO_ALARM = -1
Number = TypeVar("Number")


class Alarms(NamedTuple, Generic[Number]):
    """The numbers of two sites, or `NO_ALARM`."""

    made: Number  # the first op that made a NaN
    inherited: Number  # the first that passed one on, before any was made


def verdict(
    xp: ModuleType, input_count: int, overflow: bool, pointwise: bool, arrays: Sequence[Any]
) -> Alarms[Any]:
    """Two flags, for an op's inputs and then its outputs. `xp` is torch or jax.numpy."""
    inputs, outputs = arrays[:input_count], arrays[input_count:]

    def is_mask(x: Any) -> Any:
        return xp.isinf(x) | (x.real == xp.finfo(x.dtype).min)

    given = _any(xp, (xp.isnan(x).any() for x in inputs))
    alarm = gives = _any(xp, (xp.isnan(y).any() for y in outputs))
    if pointwise:  # by element, so that a mask hides no overflow beside it
        masked = _any(xp, map(is_mask, inputs))
        alarm = alarm | _any(xp, ((xp.isinf(y) & ~masked).any() for y in outputs))
    elif overflow:
        masked = _any(xp, (is_mask(x).any() for x in inputs))
        alarm = alarm | (_any(xp, (xp.isinf(y).any() for y in outputs)) & ~masked)
    return Alarms(alarm & ~given, gives & given)


def escapes(xp: ModuleType, overflow: bool, gradients: Sequence[Any]) -> Any:
    """Whether what raised an alarm in a derivative formula is still in its results."""
    return _any(xp, ((~xp.isfinite(g) if overflow else xp.isnan(g)).any() for g in gradients))


def _any(xp: ModuleType, flags: Iterable[Any]) -> Any:
    return functools.reduce(operator.or_, flags, xp.asarray(False))


def _record_alarm(
    made: Array,
    inherited: Array,
    site: Array,
    cut: bool,
    inputs: int,
    overflow: bool,
    pointwise: bool,
    *arrays: Array,
) -> Alarms[Array]:
    if cut:  # a sort is never fused; the CPU plugin fuses across `optimization_barrier`
        both = jnp.stack([made, inherited])
        made, inherited = jnp.sort(
            jnp.stack([both, jnp.full_like(both, NO_ALARM)]), 0, stable=False
        )[1]
    raised, none_made = verdict(jnp, inputs, overflow, pointwise, arrays), made == NO_ALARM
    return Alarms(
        jnp.where(raised.made & none_made, site, made),
        jnp.where(raised.inherited & none_made & (inherited == NO_ALARM), site, inherited),
    )


def _withdraw_alarm(made: Array, before: Array, overflow: bool, *gradients: Array) -> Array:
    return jnp.where(escapes(jnp, overflow, gradients), made, before)


record = spliced(_record_alarm, ["cut", "inputs", "overflow", "pointwise"])
withdraw = spliced(_withdraw_alarm, ["overflow"])
