"""Running each op of a device program again on the CPU, with the inputs that the device had."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from torch_bridge._diagnostics.call import Call
from torch_bridge._diagnostics.compare.agreement import Mismatch, Tolerances, exception_mismatch
from torch_bridge._diagnostics.compare.draws import is_random, random_op_mismatch
from torch_bridge._diagnostics.compare.intended import is_exact_only_with_us, may_crash_cpu
from torch_bridge._diagnostics.compare.progress import Progress
from torch_bridge._diagnostics.compare.verdict import judge_outcome, note_indices
from torch_bridge._diagnostics.sites import Site
from torch_bridge._diagnostics.tracer import Tracer
from torch_bridge._graph.markers import marked
from torch_bridge._runtime import xla
from torch_bridge._runtime.dispatcher import (
    OpOverload,
    has_kernel,
    name_of,
    op_named,
    tree_map,
)

_UNDEFINED_RESULT = frozenset(
    [
        "empty",
        "empty_like",
        "empty_strided",
        "new_empty",
        "new_empty_strided",
        "resize",
        "resize_",
        "set_",
    ]
)


class Finding(NamedTuple):
    site: int
    mismatch: Mismatch
    # The first call that differed in this way: with this op, these dtypes and this kind.
    example: Call


class Replay(Tracer):
    """Checks every op that runs on `device`."""

    def __init__(self, device: torch.device, tolerances: Tolerances, progress: Progress) -> None:
        super().__init__(on_xla=device.type == "xla")
        self._device, self._tolerances, self._progress = device, tolerances, progress
        self._cpu_notes = WeakIdKeyDictionary()
        self._examples: dict[tuple[Any, ...], Call] = {}
        self.findings: list[Finding] = []
        self.narrow_sums = 0
        self.other_choices: set[str] = set()
        self.intended: set[OpOverload] = set()
        self._host_examples: dict[tuple[int, OpOverload], Call] = {}
        self._fallbacks: collections.Counter[tuple[int, OpOverload]] = collections.Counter()
        self._host_counts = xla.fallback_counts() if self._on_xla else {}
        self.checked = 0
        self.random: set[str] = set()
        self.without_cpu_kernel: set[str] = set()
        self.used_autocast = self.met_jagged = False

    def ignores(self, op: OpOverload) -> bool:
        self.used_autocast = self.used_autocast or _autocast_is_on(self._device)
        # A device's own namespace holds its plumbing, and parts of ops that are checked whole.
        return op.is_view or name_of(op) in _UNDEFINED_RESULT or op.namespace == self._device.type

    def observe(self, call: Call, site: int, run: Callable[[], Any]) -> Any:
        if not any(map(self._is_on_device, call.operands())) and self._device.type != "cpu":
            return run()
        if _is_jagged(call):
            self.met_jagged = True
            if is_exact_only_with_us(call):
                self.without_cpu_kernel.add(str(call.op))
            return run()
        self._progress.show(f"{self.checked} ops checked, {len(self.findings)} differ")
        on_cpu = Call(call.op, *tree_map(self._to_cpu, call[1:])) if _runs_on_cpu(call.op) else None
        if self._on_xla:
            run = functools.partial(self._count_fallbacks, run, (site, call.op), on_cpu)
        if on_cpu is None or may_crash_cpu(on_cpu):
            self.without_cpu_kernel.add(str(call.op))
            return run()

        self.checked += 1
        if is_random(call.op):
            self.random.add(str(call.op))
            self._record(site, on_cpu, random_op_mismatch(on_cpu, call))
            return run()
        expected, cpu_error = [], None
        try:
            expected = on_cpu.run()
        except Exception as error:
            cpu_error = error
        try:
            result = run()
            results = call.results(result)
            actual = self._read(results)
        except Exception as error:
            self._record(site, on_cpu, exception_mismatch(cpu_error, error))
            raise
        verdict = judge_outcome(on_cpu, cpu_error or expected, actual, self._tolerances)
        if verdict.is_intended:
            self.intended.add(call.op)
        self._record(site, on_cpu, verdict.mismatch)
        self.narrow_sums += verdict.narrow_sum
        if verdict.other_choice:
            self.other_choices.add(str(call.op))
        for index in () if cpu_error else note_indices(call):
            if results[index] is not None:
                self._cpu_notes[results[index]] = expected[index]
        return result

    def on_host(self) -> Iterator[tuple[Site, int, Call | None]]:
        """Each op that left the device, how often, and a call like it on the CPU."""
        for (number, op), count in self._fallbacks.items():
            site = self.sites[number]
            if op.name() in xla.own_fallbacks:
                site = dataclasses.replace(site, op=str(op))
            yield site, count, self._host_examples.get((number, op))

    def _read(self, results: list[Any]) -> list[Any]:
        results = [x.detach() if isinstance(x, torch.Tensor) else x for x in results]
        if self._on_xla:  # graphs of one op are alike, where the program's own may not be
            tensors = [x for x in results if type(x) is torch.Tensor]
            with marked(tensors) as markers:
                xla.compute([*tensors, *markers], wait=True)
        return [x.cpu() if isinstance(x, torch.Tensor) else x for x in results]

    def _record(self, site: int, call: Call, mismatch: Mismatch | None) -> None:
        if mismatch:
            self.findings.append(Finding(site, mismatch, self._example(call, mismatch.kind)))

    def _example(self, call: Call, kind: str) -> Call:
        dtypes = (x.dtype for x in call.operands() if isinstance(x, torch.Tensor))
        return self._examples.setdefault((call.op, kind, *dtypes), call)

    def _count_fallbacks(
        self, run: Callable[[], Any], key: tuple[int, OpOverload], on_cpu: Call | None
    ) -> Any:
        # A custom op that writes leaves the device above a mode, which sees only its copies.
        for name in self._new_on_host() & xla.own_fallbacks:
            self._fallbacks[key[0], op_named(name)] += 1
        result = run()
        if self._new_on_host():
            self._fallbacks[key] += 1
            if on_cpu is not None:
                self._host_examples[key] = self._example(on_cpu, "on host")
        return result

    def _new_on_host(self) -> set[str]:
        before, self._host_counts = self._host_counts, xla.fallback_counts()
        return {op for op, n in self._host_counts.items() if n > before.get(op, 0)} - {xla.ITEM}

    def _is_on_device(self, value: Any) -> bool:
        device = value.device if isinstance(value, torch.Tensor) else value
        return isinstance(device, torch.device) and device.type == self._device.type

    def _to_cpu(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return torch.device("cpu") if isinstance(value, torch.device) else value
        return self._cpu_notes.get(value, value).detach().to("cpu", copy=True)


def _is_jagged(call: Call) -> bool:
    tensors = (x for x in call.operands() if isinstance(x, torch.Tensor))
    return name_of(call.op).startswith("_nested_") or any(x.is_nested for x in tensors)


@functools.cache
def _runs_on_cpu(op: OpOverload) -> bool:
    is_collective = "c10d" in op.namespace  # on one process alone it would wait for ever
    return not is_collective and has_kernel(op.name(), "CPU")


def _autocast_is_on(device: torch.device) -> bool:
    """Whether it is for the op that a dispatch mode is handling. A mode itself sees it as off."""
    with torch.overrides.enable_reentrant_dispatch():
        kinds = filter(torch.amp.is_autocast_available, {"cpu", device.type})
        return any(map(torch.is_autocast_enabled, kinds))
