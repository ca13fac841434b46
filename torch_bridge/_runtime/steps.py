"""The private API for ending a step on the program's behalf, and for telling when that is safe."""

import sys
import threading
from collections.abc import Iterable, Iterator
from types import FrameType

import torch

from torch_bridge._runtime import state, targets, xla
from torch_bridge._runtime.dispatcher import unseen

_TRACERS = (*targets.TRACERS, "torch_bridge._runtime.loops.")
_CALLS_COMPILED = "optimized_mod"  # the one function among them that runs a finished program
_MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__
# A thread in one of these goes on only once another has finished its work.
_AWAITING_WORK = {"Thread.join", "Future.result", "as_completed"}


def end_step(device: torch.device) -> None:
    """Compute all live tensors. Unlike `sync()`, it runs no step closure and leaves no scope."""
    xlac = xla.torch_xla()._XLAC
    with unseen():
        xlac._xla_sync_live_tensors(str(device), [], False)
    # The seed and the token are chains of nodes that no tensor holds.
    state.restart_draws(str(device))
    xlac._set_all_reduce_token(str(device), None)


def callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def innermost_layer(frames: Iterable[FrameType]) -> torch.nn.Module | None:
    return next((f.f_locals["self"] for f in frames if f.f_code is _MODULE_CALL), None)


def is_making_program() -> bool:
    """Whether this thread runs a function on stand-ins, as torch.compile and `scan` do."""
    return any(
        f"{frame.f_globals.get('__name__')}.".startswith(_TRACERS)
        and frame.f_code.co_name != _CALLS_COMPILED
        for frame in callers(sys._getframe(1))
    )


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def has_other_processes() -> bool:
    return xla.torch_xla()._XLAC._xla_get_num_processes() > 1


def has_replicas() -> bool:
    return has_other_processes() or xla.torch_xla()._XLAC._xla_get_replication_devices_count() > 1


def is_split(x: torch.Tensor) -> bool:
    """Whether `x` is known to be sharded, and not replicated."""
    return "devices=" in xla.torch_xla()._XLAC._get_xla_sharding_spec(x)


def take_node(target: torch.Tensor, source: torch.Tensor) -> None:
    """In a kernel, make `target` stand for the values of `source`."""
    torch.ops.aten._copy_from.default(source, target)


def others_may_trace() -> bool:
    """Whether another thread is in code that has imported torch, and may go on at any time."""
    if threading.active_count() == 1:
        return False
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return any(map(_may_trace, frames.values()))


def _may_trace(innermost: FrameType) -> bool:
    for frame in callers(innermost):
        module, name = frame.f_globals.get("__name__", ""), frame.f_code.co_qualname
        if name in _AWAITING_WORK or (name == "Queue.get" and _is_starved(frame, innermost)):
            return False
        if "torch" in frame.f_globals and not module.startswith("torch.utils.data."):
            return True
    return False


def _is_starved(get: FrameType, innermost: FrameType) -> bool:
    is_waiting = innermost.f_code.co_qualname == "Condition.wait"
    return is_waiting and not getattr(get.f_locals["self"], "queue", True)
