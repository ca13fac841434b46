"""Ending the steps of a loop that never calls `sync()`.

A read-back keeps nothing of what it computes on the way, so the next one computes it again, in a
longer graph. Once that is seen on one line of the program, each read-back there ends the step.
A training loop may read seldom or never, so an optimizer's steps are counted too.
"""

import collections
import contextlib
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._dispatch.rules import suspended_by
from torch_bridge._graph.growth import Reads, has_input_before
from torch_bridge._graph.markers import device_locks
from torch_bridge._graph.scalars import scalar_on_device
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._graph.wiring import upload_kind
from torch_bridge._runtime import state, steps, targets, xla
from torch_bridge._runtime.dispatcher import is_tracing_without_data

Tensors = Sequence[torch.Tensor]

# So many read-backs that come the same way, with no `sync()` between them, are a loop.
_READS_OF_A_LOOP = 4
# A loop that was followed by a `sync()` within so many turns is part of a step.
_TURNS_OF_A_STEP = 32
_GROWTHS = 2
_MAX_WAYS = 1024
_LIBRARIES = ("torch.", "torch_xla.", "torch_bridge._")

# Each hears of a turn of a loop that has no `sync()`, whether or not its graph grows.
turn_listeners: set[Callable[[torch.device], None]] = set()


class _Caller(NamedTuple):
    """The program's line, and the whole way to it. Each layer of a model has lines of its own."""

    line: Hashable
    way: int

    @classmethod
    def find(cls) -> "_Caller":
        frames = list(steps.callers(sys._getframe(2)))
        lines = [(id(frame.f_code), frame.f_lineno) for frame in frames]
        names = (f"{frame.f_globals.get('__name__')}." for frame in frames)
        depth = next((i for i, name in enumerate(names) if not name.startswith(_LIBRARIES)), 0)
        layer = id(steps.innermost_layer(frames))
        return cls((layer, lines[depth]), hash((layer, *lines)))


class _Loops:
    """What is known of the read-backs from one device."""

    def __init__(self) -> None:
        # These four hold only until the next `sync()`.
        self.updates = collections.Counter[int]()  # by optimizer, since a step last ended
        self.reads: dict[int, Reads] = {}
        self._looping: set[Hashable] = set()
        self._growing: set[Hashable] = set()
        # For a way that a `sync()` soon followed, the id of the first tensor after that `sync()`.
        self._synced: dict[int, int] = {}

    def note_sync(self, device: torch.device) -> None:
        if len(self._synced) > _MAX_WAYS:
            self._synced.clear()
        newest = xla.creation_order(scalar_on_device(False, torch.bool, device, "marker"))
        for way, reads in self.reads.items():
            self._synced[way] = newest if reads.count <= _TURNS_OF_A_STEP else 0
        self.reads, self._looping, self._growing = {}, set(), set()

    def note_end(self) -> None:
        """The other points of a loop need not end its steps too."""
        for reads in self.reads.values():
            reads.forget_growth()
        for optimizer, count in list(self.updates.items()):
            if count <= _TURNS_OF_A_STEP:
                del self.updates[optimizer]

    def note_read(self, caller: _Caller, pending: Tensors) -> bool:
        """Whether the step must end."""
        if len(self.reads) > _MAX_WAYS:
            self.reads.clear()
        reads = self.reads.get(caller.way) or self.reads.setdefault(caller.way, Reads())
        reads.count += 1
        is_looping = caller.line in self._looping
        if (reads.count == 1 and not is_looping) or upload_kind() is None or not can_end_step():
            return False
        if caller.line not in self._growing:
            reads.measure(pending)
            if not is_looping and not self._is_without_sync(caller.way, pending):
                return False
            self._looping.add(caller.line)
            if reads.growths >= _GROWTHS:
                self._growing.add(caller.line)
        _announce_turn(pending[0].device)
        reads.took_pieces |= reads.takes_pieces
        return caller.line in self._growing or reads.takes_pieces

    def _is_without_sync(self, way: int, pending: Tensors) -> bool:
        """Not if a `sync()` followed this loop before, and its tensors are still at work."""
        count = self.reads[way].count
        if count < _READS_OF_A_LOOP:
            return False
        return count > _TURNS_OF_A_STEP or not has_input_before(self._synced.get(way, 0), pending)


class _Thread(threading.local):
    is_ending = False
    ends_at_next_read = False


_devices: dict[torch.device, _Loops] = collections.defaultdict(_Loops)
_thread = _Thread()


def can_end_step() -> bool:
    """A replica that ended a step alone would wait for the others in each collective op."""
    if xla.is_eager() or suspended_by or is_tracing_without_data():
        return False
    if steps.is_in_backward() or steps.has_replicas():
        return False
    return not (steps.others_may_trace() or steps.is_making_program())


def end_step(device: torch.device) -> None:
    _thread.is_ending = True
    try:
        with device_locks[device.index]:
            steps.end_step(device)
            _devices[device].note_end()
    finally:
        _thread.is_ending = False


def end_at_next_read(*, wanted: bool) -> None:
    """For a loop that is known to grow, which so need not be seen to."""
    _thread.ends_at_next_read = wanted


def _announce_turn(device: torch.device) -> None:
    for listener in tuple(turn_listeners):
        listener(device)


def _after_update(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling():
        return
    weights = (x for group in optimizer.param_groups for x in group["params"])
    weight = next((x for x in weights if is_on_xla(x) and x.is_leaf and x.grad is not None), None)
    if weight is not None and _pending([weight]):
        updates = _devices[weight.device].updates
        updates[id(optimizer)] += 1
        if updates[id(optimizer)] > _TURNS_OF_A_STEP and can_end_step():
            _announce_turn(weight.device)
            end_step(weight.device)


def _pending(tensors: Tensors) -> Tensors:
    on_xla = [x for x in tensors if is_on_xla(x) and not state.has_own_dispatch(x)]
    return xla.pending(on_xla) if on_xla and not xla.is_eager() else []


def _example(x: torch.Tensor) -> tuple[torch.Tensor, bool]:
    """The state of a loop, and whether its last turn computed that for good."""
    row = x[3]
    for _ in range(6):
        row = row.cos()
        row.sum().item()
    return row, not (is_on_xla(row) and xla.pending([row]))


def _counting_updates() -> contextlib.ExitStack:
    undo = contextlib.ExitStack()
    undo.enter_context(register_optimizer_step_post_hook(_after_update))
    undo.callback(_devices.clear)
    return undo


without_sync = Fix(
    "without_sync",  # after "value_checks" in the alphabet, so that its hooks see a call first
    "in a loop with no `sync()`, each read-back compiles and computes all earlier steps again",
    needs=("read_back", "donation", "sync_seed", "compiled_seed"),
    dtypes=(torch.float32,),
    example=_example,
    while_on=_counting_updates,
)


@without_sync.wrap(targets.TO_HOST, targets.COMPUTE)
def _read(stock: Kernel, tensors: Tensors, *args: Any, **kwargs: Any) -> Any:
    if pending := _pending(tensors):
        device = pending[0].device
        if _thread.ends_at_next_read and can_end_step():
            _thread.ends_at_next_read = False
            _announce_turn(device)
            end_step(device)
        else:
            with device_locks[device.index]:
                if _devices[device].note_read(_Caller.find(), pending):
                    end_step(device)
    return stock(tensors, *args, **kwargs)


@without_sync.wrap(targets.STEP_MARKER, targets.COMPUTE_LIVE)
def _sync(stock: Kernel, device: str = "", *args: Any, **kwargs: Any) -> None:
    stock(device, *args, **kwargs)
    if _devices and not _thread.is_ending:
        loops = _devices[named := xla.device_named(device)]
        loops.updates.clear()
        if loops.reads:
            with device_locks[named.index]:
                loops.note_sync(named)
