"""An optimizer's step for a whole group of parameters, as one node of the lazy graph."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import torch
from jax import Array

from torch_bridge._graph import groups
from torch_bridge._graph.groups import Tensors
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import state, xla
from torch_bridge._runtime.mutation import memory_of
from xla_ops.internal import optimizers

Setting = float | torch.Tensor | None


class Step(NamedTuple):
    """What a rule of `xla_ops.internal.optimizers` is to be called with.

    Attributes:
        rule: The rule.
        columns: The parameters, their gradients, and each kind of state.
        settings: The numbers that all parameters share.
        options: The rule's flags.
        own: Those that differ: a dict for each parameter, or one for all.
        counts: The counts of steps, if they are on the device.
        takes_count: Whether the rule takes such a count, as `step`.
    """

    rule: optimizers.Rule
    columns: Sequence[Tensors]
    settings: dict[str, Setting]
    options: dict[str, bool]
    own: Sequence[dict[str, float]] = ({},)
    counts: Tensors = ()
    takes_count: bool = True


def take(step: Step, *, maximize: bool, fused: bool, counting: bool = False) -> None:
    """Update the columns in place. With `counting`, the step also adds itself to the counts."""
    on_device: dict[str, Any] = {k: v for k, v in step.settings.items() if is_on_xla(v)}
    on_host = {
        k: float(v) for k, v in step.settings.items() if v is not None and k not in on_device
    }
    group = _Group(
        step.rule,
        tuple(step.options.items()),
        maximize=maximize,
        fused=fused,
        size=len(step.columns[0]),
        columns=len(step.columns),
        takes_count=bool(step.counts) and step.takes_count,
        counting=bool(step.counts) and counting,
        on_device=tuple(on_device),
        on_host=tuple(on_host),
        own=tuple(step.own[0]),
    )
    tensors = [*itertools.chain(*step.columns), *step.counts, *on_device.values()]
    numbers = [*on_host.values(), *(number for own in step.own for number in own.values())]
    written = [x for index in group.changed_columns for x in step.columns[index]]
    written += step.counts if group.counting else ()
    groups.update(f"fused_{step.rule.__name__}", group, tensors, numbers, written)


def by_count(
    counts: Tensors, numbers_for: Callable[..., dict[str, float]], *others: Tensors
) -> list[dict[str, float]]:
    """What follows from each parameter's count, and its `others`, which are all on the host.

    Just one dict if all are equal, or what depends on it would be compiled for each parameter.
    """
    rows = list(zip(*([x.item() for x in column] for column in (counts, *others)), strict=True))
    return [numbers_for(*row) for row in (rows[:1] if len(set(rows)) == 1 else rows)]


def move_to_host(counts: Tensors) -> None:
    if held := list({id(count): count for count in counts if count.is_xla}.values()):  # type: ignore[attr-defined]
        for count, value in zip(held, xla.to_host(held), strict=True):
            state.take_contents(count, value.clone())


def shares_memory(columns: Sequence[Tensors], *, unscales: bool = False) -> bool:
    """Whether a step would write to memory that it also reaches through another tensor."""
    params, grads, *others = columns
    written = [*map(memory_of, itertools.chain(params, *others, grads if unscales else ()))]
    distinct = set(written)
    return len(distinct) < len(written) or not (
        unscales or distinct.isdisjoint(map(memory_of, grads))
    )


@dataclasses.dataclass(frozen=True)
class _Group:
    """The step, as a function of the columns, the counts and the settings, in a row."""

    rule: optimizers.Rule
    options: tuple[tuple[str, Any], ...]
    _: dataclasses.KW_ONLY
    maximize: bool
    fused: bool
    size: int
    columns: int
    takes_count: bool
    counting: bool
    on_device: tuple[str, ...]
    on_host: tuple[str, ...]
    own: tuple[str, ...]

    @property
    def changed_columns(self) -> list[int]:
        """The gradients change only if they are unscaled."""
        unscales = "grad_scale" in (*self.on_device, *self.on_host)
        return [index for index in range(self.columns) if index != 1 or unscales]

    def __call__(self, arrays: list[Array], numbers: list[Array]) -> list[Array]:
        end, last_count = self.size * self.columns, len(arrays) - len(self.on_device)
        settings = dict(zip(self.on_device, arrays[last_count:], strict=True))
        settings |= zip(self.on_host, numbers, strict=False)
        own_numbers, counts = numbers[len(self.on_host) :], arrays[end:last_count]
        if self.counting:
            taken = 1 - jnp.reshape(settings.get("found_inf", 0), ())
            counts = [count + taken.astype(count.dtype) for count in counts]
        rows = []
        for index in range(self.size):
            row = arrays[index : end : self.size]
            _check(row)
            first = index * len(self.own) if len(own_numbers) > len(self.own) else 0
            own = settings | dict(zip(self.own, own_numbers[first:], strict=False))
            if self.takes_count:
                own["step"] = counts[index]
            rows.append(
                optimizers.take_step(self.rule, row, own, self.options, self.maximize, self.fused)
            )
        changed = [row[i] for i in self.changed_columns for row in rows]
        return changed + counts if self.counting else changed


def _check(row: list[Array]) -> None:
    if len({array.shape for array in row}) > 1:
        raise RuntimeError(
            "a fused optimizer needs a gradient and state of the parameter's shape, got "
            f"{[array.shape for array in row]}"
        )
    for array in row:
        if not jnp.issubdtype(array.dtype, jnp.floating):
            raise NotImplementedError(f"a fused optimizer needs real floats, got {array.dtype}")
