"""Passing an index, or the start of a slice, as an operand once it has changed between steps.

Every subscript by an int, its gradient and a write through it come down to four ops. We compare
the n-th such call that a line makes in a step with the n-th of the step before, so a loop that is
unrolled within each step keeps its constants. The ops pass through Python only while steps
compile, or once an index has changed.
"""

import collections
import contextlib
import dataclasses
import functools
import sys
from collections.abc import Hashable
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_bridge._dispatch import stacks
from torch_bridge._dispatch.dtypes import NUMBERS
from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._dispatch.kernels import ruled
from torch_bridge._dispatch.rules import suspended_by
from torch_bridge._dispatch.stacks import Height
from torch_bridge._fixes.arguments import aten
from torch_bridge._fixes.modes.without_sync import turn_listeners
from torch_bridge._graph.plans import spliced
from torch_bridge._graph.splice import is_beyond_device, is_on_xla
from torch_bridge._runtime import steps, targets, xla
from torch_bridge._runtime.dispatcher import OpOverload

Bound = int | None

# After so many steps with no compile, no index is changing.
_QUIET_STEPS = 4
_MAX_LINES = _MAX_CALLS = 4096
_DTYPES = {*NUMBERS, torch.bool, torch.complex64, torch.complex128}


@dataclasses.dataclass
class _Line:
    """The calls of one op that a line makes, for one shape and one size of the part."""

    step: int = -1
    calls: int = 0
    starts: list[int] = dataclasses.field(default_factory=list)
    changing: set[int] = dataclasses.field(default_factory=set)
    first_change: int | None = None
    all_change: bool = False

    def changes(self, start: int, step: int) -> bool:
        """Note a call, and say whether its start has ever differed from one step to the next."""
        call = self.calls if step == self.step else 0
        self.step, self.calls = step, call + 1
        if self.all_change or call in self.changing:
            return True
        if call >= len(self.starts):
            if call < _MAX_CALLS:
                self.starts.append(start)
            return False
        if self.starts[call] == start or not _can_pass_operand():
            return False
        self.changing.add(call)
        if self.first_change is None:
            self.first_change = step
        # Or each of many indices that seldom change would cost a compile of its own.
        self.all_change = self.first_change != step
        return True


class _Watch:
    def __init__(self) -> None:
        self._rules: contextlib.ExitStack | None = None
        self._lines: dict[Hashable, _Line] = {}
        self._steps = collections.Counter[int]()
        self._compiles = self._quiet_steps = 0
        # Of the tensors that a changing index has been used on.
        self._shapes: set[torch.Size] = set()

    def lasting(self) -> contextlib.ExitStack:
        turn_listeners.add(self.note_step)
        if self._quiet_steps < _QUIET_STEPS or self._compiles != xla.compile_count():
            self.wake()
        undo = contextlib.ExitStack()
        undo.callback(self._close)
        return undo

    def note_step(self, device: torch.device) -> None:
        self._steps[device.index] += 1
        self._quiet_steps += 1
        self.note_compiles()
        if self._quiet_steps == _QUIET_STEPS and not self._shapes:
            self._disarm()

    def note_compiles(self) -> None:
        if (compiles := xla.compile_count()) != self._compiles:
            self._compiles = compiles
            self.wake()

    def looks_at(self, shape: torch.Size, dim: int) -> bool:
        try:
            is_known = shape in self._shapes
        except TypeError:  # a size that depends on the data is no plain number
            return False
        return (is_known or self._quiet_steps < _QUIET_STEPS) and -len(shape) <= dim < len(shape)

    def changes(self, op: OpOverload, x: torch.Tensor, dim: int, part: range) -> bool:
        frame: Any = sys._getframe(1)
        while frame and frame.f_globals.get("__name__", "").startswith("torch_bridge._"):
            frame = frame.f_back
        # The thread of the backward pass has no line.
        caller = frame and (id(frame.f_code), frame.f_lineno)
        shape, device = x.shape, x.device.index
        key = caller, id(op), shape, x.dtype, device, dim, len(part), part.step
        if (line := self._lines.get(key)) is None:
            if len(self._lines) >= _MAX_LINES:
                kept = [pair for pair in list(self._lines.items()) if pair[1].changing]
                self._lines = dict(kept[-_MAX_LINES // 2 :])
            line = self._lines[key] = _Line()
        if not (line.changes(part.start, self._steps[device]) and _can_take_operand(x)):
            return False
        self._shapes.add(shape)
        return True

    def wake(self) -> None:
        """Look at every call, until some steps have compiled nothing."""
        self._quiet_steps = 0
        with stacks.lock:
            if self._rules is None and self.note_step in turn_listeners:
                self._rules = contextlib.ExitStack()
                for op, rule in _RULES.items():
                    self._rules.enter_context(ruled([op], "XLA", rule, Height.ABOVE_FIXES))

    def _disarm(self) -> None:
        with stacks.lock:
            if self._rules is not None:
                self._rules.close()
            self._rules = None

    def _close(self) -> None:
        turn_listeners.discard(self.note_step)
        self._disarm()
        self._lines.clear()
        self._shapes.clear()


_watch = _Watch()


def _can_pass_operand() -> bool:
    """The processes of one sharded program must all make the same choice."""
    is_shared = xla.torch_xla().runtime.is_spmd() and steps.has_other_processes()
    return not (xla.is_eager() or suspended_by or is_shared or steps.is_making_program())


def _can_take_operand(x: torch.Tensor) -> bool:
    """XLA would gather all of a sharded tensor to slice it at an unknown place."""
    is_served = x.dtype in _DTYPES and not is_beyond_device(x.dtype) and 0 < x.numel() < 2**31
    return is_served and _can_pass_operand() and not steps.is_split(x)


def _example(x: torch.Tensor) -> tuple[list[torch.Tensor], bool]:
    """Each row in a step of its own, and whether the last two are one graph."""
    x, rows, graphs = x.cpu().to(x.device), [], ["", ""]
    _watch.wake()  # an earlier run may have compiled these graphs
    for index in range(4):
        rows.append(x[index])
        if is_on_xla(x):
            graphs.append(xla.stablehlo_text(rows[-1:]))
            xla.torch_xla().sync()
    return rows, graphs[-1] == graphs[-2]


changing_index = Fix(
    "changing_index",
    "compiles each step again if an index or the bounds of a slice move, as in `sigmas[i]`",
    dtypes=(torch.float32,),
    example=_example,
    while_on=_watch.lasting,
)


@changing_index.wrap(targets.STEP_MARKER)
def _step(stock: Kernel, device: str = "", *args: Any, **kwargs: Any) -> None:
    stock(device, *args, **kwargs)
    _watch.note_step(xla.device_named(device))


@changing_index.wrap(targets.TO_HOST, targets.COMPUTE)
def _read(stock: Kernel, *args: Any, **kwargs: Any) -> Any:
    result = stock(*args, **kwargs)
    _watch.note_compiles()
    return result


def _select(op: OpOverload, stock: Kernel, self: torch.Tensor, dim: int, index: int) -> Any:
    if (row := _row(self, dim, index)) and _watch.changes(op, self, dim, row):
        return _read_row(self, _operand(row, self), dim % self.ndim)
    return stock(self, dim, index)


def _select_scatter(
    op: OpOverload, stock: Kernel, self: torch.Tensor, src: torch.Tensor, dim: int, index: int
) -> Any:
    row = _row(self, dim, index)
    if row and _watch.changes(op, self, dim, row) and _fits(src, self, dim, ()):
        return _write_row(self, src, _operand(row, self), dim % self.ndim)
    return stock(self, src, dim, index)


def _slice(op: OpOverload, stock: Kernel, self: torch.Tensor, dim: int, *bounds: Bound) -> Any:
    result = stock(self, dim, *bounds)
    if (rows := _rows(self, dim, *bounds)) and _watch.changes(op, self, dim, rows):
        # torch_xla's own result knows what it was sliced from, which its `as_strided` asks.
        moved = _read_rows(self, _operand(rows, self), dim % self.ndim, len(rows), rows.step)
        steps.take_node(result, moved)
    return result


def _slice_scatter(
    op: OpOverload, stock: Kernel, self: torch.Tensor, src: torch.Tensor, dim: int, *bounds: Bound
) -> Any:
    rows = _rows(self, dim, *bounds)
    if rows and _watch.changes(op, self, dim, rows) and _fits(src, self, dim, (len(rows),)):
        return _write_rows(self, src, _operand(rows, self), dim % self.ndim, rows.step)
    return stock(self, src, dim, *bounds)


_RULES: dict[OpOverload, Kernel] = {
    aten.select_copy.int: _select,
    aten.select_scatter.default: _select_scatter,
    aten.slice_copy.Tensor: _slice,
    aten.slice_scatter.default: _slice_scatter,
}


def _row(x: torch.Tensor, dim: int, index: int) -> range | None:
    shape = x.shape
    if type(index) is int and _watch.looks_at(shape, dim) and -shape[dim] <= index < shape[dim]:
        return range(first := index % shape[dim], first + 1)
    return None


def _rows(x: torch.Tensor, dim: int, *bounds: Bound) -> range | None:
    """None for a slice that cannot move, and for one that is torch_xla's to refuse."""
    shape, step = x.shape, bounds[-1]
    if torch.SymInt in map(type, bounds) or not (step and step > 0 and _watch.looks_at(shape, dim)):
        return None
    rows = range(shape[dim])[slice(*bounds)]
    return rows if len(rows) < shape[dim] else None


def _fits(src: torch.Tensor, x: torch.Tensor, dim: int, sizes: tuple[int, ...]) -> bool:
    dim %= x.ndim
    shape = (*x.shape[:dim], *sizes, *x.shape[dim + 1 :])
    return src.device == x.device and src.dtype == x.dtype and src.shape == shape


def _operand(part: range, beside: torch.Tensor) -> torch.Tensor:
    """A new buffer each time: two indices that shared one while equal would make another graph."""
    return xla.upload(torch.from_numpy(np.array(part.start, np.int32)), beside.device)


@functools.partial(spliced, static=["dim"])
def _read_row(x: Array, index: Array, dim: int) -> Array:
    return lax.dynamic_index_in_dim(x, index, dim, keepdims=False)


@functools.partial(spliced, static=["dim"])
def _write_row(x: Array, row: Array, index: Array, dim: int) -> Array:
    return lax.dynamic_update_slice_in_dim(x, jnp.expand_dims(row, dim).astype(x.dtype), index, dim)


@functools.partial(spliced, static=["dim", "count", "step"])
def _read_rows(x: Array, start: Array, dim: int, count: int, step: int) -> Array:
    span = lax.dynamic_slice_in_dim(x, start, (count - 1) * step + 1, dim)
    return lax.slice_in_dim(span, 0, None, step, dim) if count > 1 < step else span


@functools.partial(spliced, static=["dim", "step"])
def _write_rows(x: Array, rows: Array, start: Array, dim: int, step: int) -> Array:
    rows = rows.astype(x.dtype)
    if rows.shape[dim] > 1 < step:
        gaps = [(0, 0, (step - 1) * (axis == dim)) for axis in range(x.ndim)]
        is_written = lax.pad(jnp.ones(rows.shape, bool), False, gaps)
        span = lax.dynamic_slice_in_dim(x, start, is_written.shape[dim], dim)
        rows = jnp.where(is_written, lax.pad(rows, jnp.zeros((), x.dtype), gaps), span)
    return lax.dynamic_update_slice_in_dim(x, rows, start, dim)
