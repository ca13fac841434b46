"""`watch_nonfinite`: the first op that makes a NaN, found without stopping the lazy graph.

Two int32s on the device hold the sites of the first alarms. Each op adds a node to the graph that
updates them, so every step has the same graph, and the user's own sync computes it. An op checks
its inputs afresh: XLA merges that with the check of the op that made them.
"""

import cmath
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torch_bridge._diagnostics.call import Call, spread
from torch_bridge._diagnostics.sites import Site
from torch_bridge._diagnostics.tracer import Tracer
from torch_bridge._diagnostics.watch.alarms import (
    NO_ALARM,
    Alarms,
    escapes,
    record,
    verdict,
    withdraw,
)
from torch_bridge._diagnostics.watch.formulas import Gradients, around_formulas
from torch_bridge._graph.scalars import scalar_on_device
from torch_bridge._runtime import xla
from torch_bridge._runtime.dispatcher import (
    OpOverload,
    name_of,
    parameters_of,
    schema_of,
    without_dispatch_modes,
)

# XLA would fuse the whole chain of checks into one kernel, which takes minutes to compile.
_SITES_PER_FUSION = 4
# What these give was in their arguments, or is uninitialised memory.
_ONLY_MOVE = frozenset(
    [
        "_unsafe_view",
        "abs",
        "cat",
        "clone",
        "constant_pad_nd",
        "diagonal_backward",
        "embedding",
        "empty",
        "empty_like",
        "empty_strided",
        "flip",
        "gather",
        "index",
        "index_select",
        "masked_fill",
        "neg",
        "new_empty",
        "new_empty_strided",
        "new_ones",
        "new_zeros",
        "ones",
        "ones_like",
        "relu",
        "repeat",
        "resize",
        "resize_",
        "roll",
        "select_backward",
        "select_scatter",
        "set_",
        "slice_backward",
        "slice_scatter",
        "stack",
        "threshold_backward",
        "tril",
        "triu",
        "where",
        "zero",
        "zeros",
        "zeros_like",
    ]
)
_CASTS = frozenset({"_to_copy", "copy", "copy_"})
_HOST_READS = frozenset({"_local_scalar_dense", "_to_copy"})
# Their infinity is the exact answer at 0, and `mask.log()` is a way to build a mask.
_LOGARITHMS = frozenset({"log", "log2", "log10", "log1p"})


class Watch:
    """What `watch_nonfinite` has seen."""

    def __init__(self, tracer: "_Watcher") -> None:
        self._tracer = tracer

    @property
    def first(self) -> Site | None:
        """The first op that raised the alarm, or None. Reading it waits for the device."""
        with without_dispatch_modes():
            return self._tracer.first()

    @property
    def inherited(self) -> Site | None:
        """The first op that passed on a NaN from outside the block, such as one in a batch.

        It is None if there is none, or if `first` came before it. Reading it waits for the device.
        """
        with without_dispatch_modes():
            return self._tracer.inherited()

    def __repr__(self) -> str:
        return f"Watch(first={self.first!r}, inherited={self.inherited!r})"


@contextlib.contextmanager
def watch_nonfinite(*, overflow: bool = False) -> Iterator[Watch]:
    """Find the first op, forward or backward, that makes a NaN from inputs that had none.

    The checks join the lazy graph, and nothing is read back until you ask for `watch.first`, in
    the block or after it. It has `.op`, `.module`, `.source` and `.backward`. The block can hold
    any number of steps. Ops on CPU tensors are watched too; ops of other threads are not.

    A NaN that an op's derivative makes and then masks, as `norm` does at 0, is no finding. One
    that came from outside the block shows in `watch.inherited`.

    Args:
        overflow: Also report an infinity made from finite inputs. Masks raise no alarm, whether
            they hold -inf, the dtype's lowest value or `log(0)`.

    Yields:
        The `Watch`, which holds the findings.

    >>> import torch_xla
    >>> x = torch.tensor([4.0, 1.0], device=torch_xla.device())
    >>> with watch_nonfinite() as watch:
    ...     y = (x - 2).sqrt().sum()
    >>> watch.first.op
    'aten.sqrt.default'
    """
    watcher = _Watcher(overflow)
    with watcher, around_formulas(watcher, watcher.before_formula, watcher.after_formula):
        yield Watch(watcher)


class _Watcher(Tracer):
    def __init__(self, overflow: bool) -> None:
        super().__init__(on_xla=True)
        self._overflow = overflow
        self._on_device: dict[torch.device, Alarms[torch.Tensor]] = {}
        self._on_host = Alarms(NO_ALARM, NO_ALARM)
        # The devices' alarms at the time that the host inherited a NaN, perhaps from one of them.
        self._before_host: list[Alarms[torch.Tensor]] | None = None
        self._before_formula: tuple[dict[torch.device, Alarms[torch.Tensor]], int] | None = None
        self._reads_since_sync: set[int] = set()
        self._syncs = 0

    def first(self) -> Site | None:
        # An alarm on the host ends the watch, so any on the device came before it.
        made = [int(alarms.made.cpu()) for alarms in self._on_device.values()]
        return self._first_of([*made, self._on_host.made])

    def inherited(self) -> Site | None:
        devices = self._on_device.values() if self._before_host is None else self._before_host
        sites = [int(alarms.inherited.cpu()) for alarms in devices]
        if self._before_host is not None and all(a.made.cpu() == NO_ALARM for a in devices):
            sites.append(self._on_host.inherited)
        return self._first_of(sites)

    def before_formula(self) -> None:
        self._before_formula = dict(self._on_device), self._on_host.made

    def after_formula(self, gradients: Gradients) -> None:
        """Take back an alarm for a NaN that the formula masked."""
        if self._before_formula is None:  # it ran a backward pass, whose alarms stand
            return
        (on_device, on_host), self._before_formula = self._before_formula, None
        results = [g for g in gradients if g is not None and _can_hold_nan(g)]
        changed = [d for d, alarms in self._on_device.items() if alarms is not on_device.get(d)]
        if not changed and self._on_host.made == on_host:
            return
        with without_dispatch_modes(), torch.no_grad():
            for device in changed:
                if here := [g for g in results if g.device == device]:
                    now, before = self._on_device[device], on_device.get(device) or _quiet(device)
                    made = withdraw(now.made, before.made, self._overflow, *here)
                    self._on_device[device] = now._replace(made=made)
            here = [g for g in results if g.is_cpu]
            if here and not escapes(torch, self._overflow, here):
                self._on_host = self._on_host._replace(made=on_host)

    def ignores(self, op: OpOverload) -> bool:
        return self._on_host.made != NO_ALARM or _only_moves(op)

    def observe(self, call: Call, site: int, run: Callable[[], Any]) -> Any:
        name, operands = name_of(call.op), call.operands()
        if name in _HOST_READS and _reads_device(call):
            self._before_read(call.args[0], site)
        if name in _CASTS and not self._overflow:
            return run()
        if name in ("copy", "copy_"):
            operands = operands[1:]  # the first is only written over
        elif outs := _out_names(call.op):
            read = {key: value for key, value in call.kwargs.items() if key not in outs}
            operands = call._replace(kwargs=read).operands()
        inputs = list(filter(_can_hold_nan, operands))
        if schema_of(call.op).is_mutable:
            inputs = [x.clone() for x in inputs]
        result = run()
        results = spread(call.written() if result is None else [result])
        if outputs := list(filter(_can_hold_nan, results)):
            self._check(call.op, site, inputs, outputs, operands)
        return result

    def _check(
        self,
        op: OpOverload,
        site: int,
        inputs: list[torch.Tensor],
        outputs: list[torch.Tensor],
        operands: list[Any],
    ) -> None:
        device = outputs[0].device
        numbers = [x for x in operands if isinstance(x, float | complex)]
        if foreign := [x for x in inputs if x.device != device]:
            if any(x.ndim or not x.is_cpu for x in foreign):
                return  # a transfer
            numbers += [x.item() for x in foreign]
            inputs = [x for x in inputs if x.device == device]
        if any(map(cmath.isnan, numbers)):
            return
        overflow = (
            self._overflow
            and name_of(op).rstrip("_") not in _LOGARITHMS
            and not any(_is_mask_value(number, outputs[0].dtype) for number in numbers)
        )
        rule = (len(inputs), overflow, overflow and torch.Tag.pointwise in op.tags)
        if device.type == "xla":
            alarms = self._on_device.get(device) or _quiet(device)
            number = scalar_on_device(site, torch.int32, device, "watched site")
            cut = site % _SITES_PER_FUSION == 0
            self._on_device[device] = record(*alarms, number, cut, *rule, *inputs, *outputs)
        elif outputs[0].is_cpu:
            raised = verdict(torch, *rule, [*inputs, *outputs])
            if raised.made:
                self._on_host = self._on_host._replace(made=site)
            elif raised.inherited and self._before_host is None:
                self._on_host = self._on_host._replace(inherited=site)
                self._before_host = list(self._on_device.values())

    def _first_of(self, sites: list[int]) -> Site | None:
        return next((self.sites[site] for site in sites if site != NO_ALARM), None)

    def _before_read(self, tensor: torch.Tensor, site: int) -> None:
        """In a loop that reads results and never syncs, compute the alarm along with them.

        It would otherwise hold on to the graph of every step.
        """
        if (syncs := xla.sync_count()) != self._syncs:
            self._syncs = syncs
            self._reads_since_sync.clear()
        if site in self._reads_since_sync and tensor.device in self._on_device:
            xla.compute([tensor, *self._on_device[tensor.device]])
        self._reads_since_sync.add(site)


def _quiet(device: torch.device) -> Alarms[torch.Tensor]:
    return Alarms(*(scalar_on_device(NO_ALARM, torch.int32, device, f) for f in Alarms._fields))


@functools.cache
def _only_moves(op: OpOverload) -> bool:
    return op.is_view or torch.Tag.view_copy in op.tags or name_of(op) in _ONLY_MOVE


@functools.cache
def _out_names(op: OpOverload) -> frozenset[str]:
    return frozenset(parameter.name for parameter in parameters_of(op) if parameter.is_out)


def _reads_device(call: Call) -> bool:
    to_host = name_of(call.op) != "_to_copy" or call.kwargs.get("device") == torch.device("cpu")
    return to_host and call.args[0].is_xla


def _can_hold_nan(x: Any) -> bool:
    return (
        isinstance(x, torch.Tensor)
        and (x.dtype.is_floating_point or x.dtype.is_complex)
        and x.layout == torch.strided
    )


def _is_mask_value(number: complex, dtype: torch.dtype) -> bool:
    return cmath.isinf(number) or number.real <= torch.finfo(dtype).min
