"""Donating a buffer only when no tensor needs its values.

Two kinds of tensor hold the buffer of one that was written in place. A copy that torch_xla never
made needs the old values, so its buffer is kept. An alias will take the new ones when it is next
read, so its buffer is donated. But a view is taken without that read, and so of the lost buffer.
"""

import contextlib
from typing import Any

import numpy as np
import torch

from torch_bridge._dispatch import stacks
from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._dispatch.kernels import ruled
from torch_bridge._dispatch.stacks import Height
from torch_bridge._fixes.arguments import aten
from torch_bridge._graph import buffers
from torch_bridge._graph.markers import overwriting_nothing
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import state, storage, targets, xla
from torch_bridge._runtime.dispatcher import OpOverload

# These add no node, and `nn.Parameter` refuses a result of theirs that has passed through Python.
_PLAIN_ALIASES = {aten.detach.default, aten.alias.default}
_OTHER_VIEWS = {
    aten._unsafe_view.default,
    aten.as_strided_.default,
    aten.squeeze_.default,
    aten.squeeze_.dim,
    aten.squeeze_.dims,
    aten.t_.default,
    aten.transpose_.default,
    aten.unsqueeze_.default,
}


def _view(_op: OpOverload, stock: Kernel, keys: Any, base: torch.Tensor, *values: Any) -> Any:
    if is_on_xla(base):
        storage.catch_up(base)
    return stock(keys, base, *values)


class _LostBuffers:
    """The donated buffers that aliases hold. Views pass through Python only while there is one."""

    def __init__(self) -> None:
        self._lost: dict[torch.device, np.ndarray] = {}
        self._rules: contextlib.ExitStack | None = None

    def are_held(self) -> bool:
        return self._rules is not None

    def update(self, device: torch.device, holders: buffers.Holders) -> None:
        if not (len(holders.stale) or self._rules):
            return
        with stacks.lock:
            still_held = np.intersect1d(self._lost.get(device, holders.stale), holders.held)
            self._lost[device] = np.union1d(still_held, holders.stale)
            if not any(map(len, self._lost.values())):
                self.close()
            elif self._rules is None:
                views = (set(state.view_ops()) - _PLAIN_ALIASES) | _OTHER_VIEWS
                self._rules = ruled(views, "Functionalize", _view, Height.BENEATH_FIXES)

    def close(self) -> None:
        with stacks.lock:
            if self._rules is not None:
                self._rules.close()
            self._rules = None
            self._lost.clear()


_lost_buffers = _LostBuffers()


def _example(x: torch.Tensor) -> torch.Tensor:
    weight = x.cpu().to(x.device)
    best = weight.clone()
    best.cpu()
    weight.neg_()
    if is_on_xla(x):
        xla.torch_xla().sync(wait=True)
    return best


donation = Fix(
    "donation",
    "`sync()` gives away a buffer that a copy or an alias still holds, and its next use raises",
    needs=("graph_identity",),  # whose lock keeps other threads from computing these tensors
    dtypes=(torch.float32,),
    example=_example,
    while_on=lambda: contextlib.closing(_lost_buffers),
)


@donation.wrap(targets.STEP_MARKER, targets.COMPUTE_LIVE)
def _compute_all(stock: Kernel, device: str = "", *args: Any, **kwargs: Any) -> None:
    named = xla.device_named(device)
    if named.index in overwriting_nothing and not _lost_buffers.are_held():
        return stock(device, *args, **kwargs)
    holders = buffers.holders(named)
    _lost_buffers.update(named, holders)
    # They are the newest tensors, so theirs are the last claims, and nothing has overwritten them.
    claimants = [storage.claimant(x) for x in holders.at_risk]
    stock(device, *args, **kwargs)
    return claimants.clear()
