"""Putting what torch_xla's hash leaves out of a graph into the name of one more node."""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

import torch

from torch_bridge._graph import wiring
from torch_bridge._graph.scalars import scalar_on_device
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import state, xla

# Each says how a setting that the hash leaves out now differs from its default, if it does.
settings: list[Callable[[], str]] = []
# Nothing may compute a device's tensors between our reading of their graph and its execution.
device_locks: dict[int, threading.RLock] = collections.defaultdict(threading.RLock)
# The devices that are now computing all live tensors, of which none takes another's place.
overwriting_nothing: set[int] = set()


@contextlib.contextmanager
def marked(tensors: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Gives the marker, if any, that the block must compute together with `tensors`."""
    on_xla = [x for x in tensors if is_on_xla(x) and not state.has_own_dispatch(x)]
    if not on_xla:
        yield []
        return
    with device_locks[on_xla[0].device.index]:
        yield _markers(wiring.digest_of(on_xla), on_xla[0].device)


@contextlib.contextmanager
def marked_step(device: torch.device) -> Iterator[list[torch.Tensor]]:
    """Keeps a marker alive, if one is needed, for a block that computes all live tensors."""
    with device_locks[device.index]:
        digest, may_overwrite = wiring.digest_of_live(device)
        alive = _markers(digest, device)
        if not may_overwrite:
            overwriting_nothing.add(device.index)
        try:
            yield alive
        finally:
            overwriting_nothing.discard(device.index)


def with_marked_result(results: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """`results`, of which one passes through a marker. This adds no result and no parameter."""
    pending = xla.pending(list(results))
    if not pending:
        return list(results)
    with device_locks[pending[0].device.index], xla.lazily():
        name = _name(wiring.digest_of(results))
        marker = xla.named(name, pending[0]) if name else pending[0]
    return [
        marker if xla.creation_order(x) == xla.creation_order(pending[0]) else x for x in results
    ]


def _markers(digest: str | None, device: torch.device) -> list[torch.Tensor]:
    if not (name := _name(digest)):
        return []
    with xla.lazily():
        return [xla.named(name, scalar_on_device(False, torch.bool, device, "marker"))]


def _name(digest: str | None) -> str:
    return "" if digest is None else digest + "".join(setting() for setting in settings)
