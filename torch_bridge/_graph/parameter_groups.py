"""An optimizer's step for a whole group of parameters, as one node of the lazy graph."""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jax import Array, lax

from torch_bridge._graph import dtypes
from torch_bridge._graph.splice import Operand, Splice, is_downcasting, is_on_xla
from torch_bridge._runtime import xla
from torch_bridge._runtime.dispatcher import dispatch_key
from torch_bridge._runtime.mutation import memory_of, overwrite
from xla_ops.internal import optimizers

Tensors = Sequence[torch.Tensor]
Setting = float | torch.Tensor | None
_Spec = tuple[torch.Size, torch.dtype, str]

_updated: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()


def step_group(
    rule: optimizers.Rule,
    columns: Sequence[Tensors],
    steps: Tensors | None,
    settings: dict[str, Setting],
    *,
    maximize: bool,
    **options: bool,
) -> None:
    """Update `columns` in place: the parameters, their gradients, and each kind of state.

    `steps` holds each parameter's count of steps, for the rules that take one.
    """
    params = columns[0]
    lists = [*columns] if steps is None else [*columns, steps]
    if any(len(tensors) != len(params) for tensors in lists):
        sizes = [len(tensors) for tensors in lists]
        raise RuntimeError(f"a fused optimizer needs lists of one length, got lengths {sizes}")
    tensors = [tensor for column in columns for tensor in column]
    if not all(map(is_on_xla, tensors)):
        raise RuntimeError(
            "a fused optimizer needs its parameters, gradients and state on one device, got "
            f"{sorted({str(tensor.device) for tensor in tensors})}"
        )
    if len(params) > 1 and shares_memory(columns, unscales=settings["grad_scale"] is not None):
        # As on the CPU, each parameter sees what was written for those before it.
        for index in range(len(params)):
            row, count = [[column[index]] for column in columns], steps and [steps[index]]
            step_group(rule, row, count, settings, maximize=maximize, **options)
        return
    device = params[0].device
    on_device: dict[str, Any] = {
        name: value for name, value in settings.items() if is_on_xla(value)
    }
    on_host = {k: float(v) for k, v in settings.items() if v is not None and k not in on_device}
    wide = torch.float64 if any(p.dtype == torch.float64 for p in params) else torch.float32
    counts = _counts_on_host(steps or [])
    # A new buffer for each call: groups that shared one while their settings happened to be equal
    # would make another graph.
    numbers = torch.tensor([*on_host.values(), *counts], dtype=wide, device="cpu")
    if is_downcasting():  # bfloat16 would make 1 of 0.999, so they travel as bits
        numbers = numbers.float().view(torch.int32)
    if steps is not None and not counts:
        tensors += [step if is_on_xla(step) else xla.upload(step, device) for step in steps]
    tensors += [*on_device.values(), xla.upload(numbers, device)]

    names = tuple(on_device), tuple(on_host)
    layout = len(params), len(columns), steps is not None and not counts
    group = _Group(rule, *layout, *names, tuple(options.items()), maximize)
    element_type = xla.element_type_reader()
    specs = tuple([(tensor.shape, tensor.dtype, element_type(tensor)) for tensor in tensors])
    changed = [tensor for index in group.changed_columns for tensor in columns[index]]
    with dispatch_key(torch.DispatchKey.Functionalize, on=False):
        for tensor, result in zip(changed, _splice(group, specs).call(tensors), strict=True):
            overwrite(tensor, result)
            _updated[id(tensor)] = tensor


def shares_memory(columns: Sequence[Tensors], *, unscales: bool = False) -> bool:
    """Whether a step would write to memory that it also reaches through another tensor."""
    params, grads, *state = ([memory_of(tensor) for tensor in column] for column in columns)
    written = list(itertools.chain(params, *state, grads if unscales else ()))
    distinct = set(written)
    return len(distinct) < len(written) or not (unscales or distinct.isdisjoint(grads))


def _counts_on_host(steps: Tensors) -> list[float]:
    """Just one if all are equal, or what depends on it would be compiled for each parameter."""
    if not steps or any(map(is_on_xla, steps)):
        return []
    counts = torch.stack(list(steps)).tolist()
    return counts[:1] if len(set(counts)) == 1 else counts


def is_step_pending() -> bool:
    """Whether some result of a step is still to be computed."""
    if _updated and not xla.pending(list(_updated.values())):
        _updated.clear()
    return bool(_updated)


@dataclasses.dataclass(frozen=True)
class _Group:
    """The step, as a function of the columns, the counts of steps and the settings, in a row."""

    rule: optimizers.Rule
    size: int
    columns: int
    steps_on_device: bool
    on_device: tuple[str, ...]
    on_host: tuple[str, ...]
    options: tuple[tuple[str, Any], ...]
    maximize: bool

    @property
    def changed_columns(self) -> list[int]:
        """The gradients change only if they are unscaled."""
        unscales = "grad_scale" in (*self.on_device, *self.on_host)
        return [index for index in range(self.columns) if index != 1 or unscales]

    def __call__(self, *arrays: Array) -> list[list[Array]]:
        end = self.size * self.columns
        *scalars, numbers = arrays[end + self.size * self.steps_on_device :]
        if numbers.dtype == np.int32:
            numbers = lax.bitcast_convert_type(numbers, np.float32)
        # Counts that were on the host follow the other numbers.
        named, counts = list(numbers[: len(self.on_host)]), list(numbers[len(self.on_host) :])
        settings = dict(zip((*self.on_device, *self.on_host), (*scalars, *named), strict=True))
        steps = arrays[end:] if self.steps_on_device else counts
        rows = []
        for index in range(self.size):
            row = arrays[index : end : self.size]
            if len({array.shape for array in row}) > 1:
                raise RuntimeError(
                    "a fused optimizer needs a gradient and state of the parameter's shape, got "
                    f"{[array.shape for array in row]}"
                )
            own = {**settings, "step": steps[index % len(steps)]} if steps else settings
            rows.append(optimizers.take_step(self.rule, row, own, self.options, self.maximize))
        return [[row[i] for row in rows] for i in self.changed_columns]


@functools.lru_cache(maxsize=256)
def _splice(group: _Group, specs: tuple[_Spec, ...]) -> Splice:
    for _, dtype, _ in specs[: group.size * group.columns]:
        if not dtype.is_floating_point:
            raise NotImplementedError(f"a fused optimizer needs real floats, got {dtype}")
    operands = [Operand(tuple(size), dtype, dtypes.from_xla(held)) for size, dtype, held in specs]
    return Splice(f"fused_{group.rule.__name__}", group, operands)
