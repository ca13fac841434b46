"""`watch_nonfinite`: the first op that makes a NaN, found without stopping the lazy graph.

One int32 on the device holds the site of the first alarm. Each op adds a node to the graph that
updates it, so every step has the same graph, and the user's own sync computes it. An op checks
its inputs afresh: XLA merges that with the check of the op that made them.
"""

import cmath
import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from torch_bridge._diagnostics.call import Call, spread
from torch_bridge._diagnostics.sites import Site
from torch_bridge._diagnostics.tracer import Tracer
from torch_bridge._graph import runtime
from torch_bridge._graph.plans import spliced
from torch_bridge._graph.scalars import scalar_on_device
from torch_bridge._graph.torch_internals import OpOverload, without_dispatch_modes

_NO_ALARM = -1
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

    def __repr__(self) -> str:
        return f"Watch(first={self.first!r})"


@contextlib.contextmanager
def watch_nonfinite(*, overflow: bool = False) -> Iterator[Watch]:
    """Find the first op, forward or backward, that makes a NaN from inputs that had none.

    The checks join the lazy graph, and nothing is read back until you ask for `watch.first`, in
    the block or after it. It has `.op`, `.module`, `.source` and `.backward`. The block can hold
    any number of steps. Ops on CPU tensors are watched too; ops of other threads are not.

    Args:
        overflow: Also report an infinity made from finite inputs. Masks raise no alarm, whether
            they hold -inf, the dtype's lowest value or `log(0)`.

    >>> import torch_xla
    >>> x = torch.tensor([4.0, 1.0], device=torch_xla.device())
    >>> with watch_nonfinite() as watch:
    ...     y = (x - 2).sqrt().sum()
    >>> watch.first.op
    'aten.sqrt.default'
    """
    with _Watcher(overflow) as watcher:
        yield Watch(watcher)


class _Watcher(Tracer):
    def __init__(self, overflow: bool) -> None:
        super().__init__(on_xla=True)
        self._overflow = overflow
        self._on_device: dict[torch.device, torch.Tensor] = {}
        self._on_host = _NO_ALARM
        self._reads_since_sync: set[int] = set()
        self._syncs = 0

    def first(self) -> Site | None:
        # An alarm on the host ends the watch, so any on the device came before it.
        alarms = [*(int(alarm.cpu()) for alarm in self._on_device.values()), self._on_host]
        return next((self.sites[site] for site in alarms if site != _NO_ALARM), None)

    def ignores(self, op: OpOverload) -> bool:
        return self._on_host != _NO_ALARM or _only_moves(op)

    def observe(self, call: Call, site: int, run: Callable[[], Any]) -> Any:
        name, operands = call.op._opname, call.operands()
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
        if call.op._schema.is_mutable:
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
            and op._opname.rstrip("_") not in _LOGARITHMS
            and not any(_is_mask_value(number, outputs[0].dtype) for number in numbers)
        )
        rule = (len(inputs), overflow, overflow and torch.Tag.pointwise in op.tags)
        if device.type == "xla":
            alarm = self._on_device.get(device)
            if alarm is None:
                alarm = scalar_on_device(_NO_ALARM, torch.int32, device, "no alarm")
            number = scalar_on_device(site, torch.int32, device, "watched site")
            cut = site % _SITES_PER_FUSION == 0
            self._on_device[device] = _recorder()(alarm, number, cut, *rule, *inputs, *outputs)
        elif outputs[0].is_cpu and _raises_alarm(torch, *rule, [*inputs, *outputs]):
            self._on_host = site

    def _before_read(self, tensor: torch.Tensor, site: int) -> None:
        """In a loop that reads results and never syncs, compute the alarm along with them.

        It would otherwise hold on to the graph of every step.
        """
        if (syncs := runtime.sync_count()) != self._syncs:
            self._syncs = syncs
            self._reads_since_sync.clear()
        if site in self._reads_since_sync and tensor.device in self._on_device:
            runtime.compute([tensor, self._on_device[tensor.device]])
        self._reads_since_sync.add(site)


@functools.cache
def _recorder() -> Callable[..., torch.Tensor]:
    def record_alarm(
        alarm: Array,
        site: Array,
        cut: bool,
        inputs: int,
        overflow: bool,
        pointwise: bool,
        *arrays: Array,
    ) -> Array:
        if cut:  # a sort is never fused; the CPU plugin fuses across `optimization_barrier`
            alarm = jnp.sort(jnp.stack([alarm, jnp.int32(_NO_ALARM)]), stable=False)[1]
        raised = _raises_alarm(jnp, inputs, overflow, pointwise, arrays)
        return jnp.where(raised & (alarm == _NO_ALARM), site, alarm)

    return spliced(record_alarm, static=["cut", "inputs", "overflow", "pointwise"])


def _raises_alarm(
    xp: ModuleType, input_count: int, overflow: bool, pointwise: bool, arrays: Sequence[Any]
) -> Any:
    """The rule, for an op's inputs and then its outputs. `xp` is torch or jax.numpy."""
    inputs, outputs = arrays[:input_count], arrays[input_count:]

    def either(flags: Any) -> Any:
        return functools.reduce(operator.or_, flags, xp.asarray(False))

    def is_mask(x: Any) -> Any:
        return xp.isinf(x) | (x.real == xp.finfo(x.dtype).min)

    alarm = either(xp.isnan(y).any() for y in outputs)
    if pointwise:  # by element, so that a mask hides no overflow beside it
        masked = either(map(is_mask, inputs))
        alarm = alarm | either((xp.isinf(y) & ~masked).any() for y in outputs)
    elif overflow:
        masked = either(is_mask(x).any() for x in inputs)
        alarm = alarm | (either(xp.isinf(y).any() for y in outputs) & ~masked)
    return alarm & ~either(xp.isnan(x).any() for x in inputs)


@functools.cache
def _only_moves(op: OpOverload) -> bool:
    return op.is_view or torch.Tag.view_copy in op.tags or op._opname in _ONLY_MOVE


@functools.cache
def _out_names(op: OpOverload) -> frozenset[str]:
    return frozenset(parameter.name for parameter in op._schema.arguments if parameter.is_out)


def _reads_device(call: Call) -> bool:
    to_host = call.op._opname != "_to_copy" or call.kwargs.get("device") == torch.device("cpu")
    return to_host and call.args[0].is_xla


def _can_hold_nan(x: Any) -> bool:
    return (
        isinstance(x, torch.Tensor)
        and (x.dtype.is_floating_point or x.dtype.is_complex)
        and x.layout == torch.strided
    )


def _is_mask_value(number: complex, dtype: torch.dtype) -> bool:
    return cmath.isinf(number) or number.real <= torch.finfo(dtype).min
