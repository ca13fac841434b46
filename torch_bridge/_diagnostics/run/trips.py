"""A process's trips to the host: its read-backs, and the ops that ran there."""

import collections
import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch

from torch_bridge._diagnostics.run.lines import current_stack, line_of
from torch_bridge._dispatch.fix import Kernel
from torch_bridge._dispatch.kernels import ruled
from torch_bridge._dispatch.patching import hooked
from torch_bridge._dispatch.stacks import Height
from torch_bridge._graph.spans import OwnRead
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import targets, xla
from torch_bridge._runtime.dispatcher import OpOverload, current_autograd_node

aten = torch.ops.aten
_UNKNOWN = "at an unknown line"


class _Thread(threading.local):
    is_reading = False


class Trips(contextlib.ExitStack):
    """Counts by place until it is closed. `graphs_run` gives a count for the calling thread."""

    def __init__(self, graphs_run: Callable[[], int]) -> None:
        super().__init__()
        self.reads: collections.Counter[str] = collections.Counter()
        self.reads_that_computed: collections.Counter[str] = collections.Counter()
        self._ops: collections.Counter[tuple[str, str]] = collections.Counter()
        self._graphs_run, self._thread, self._lock = graphs_run, _Thread(), threading.Lock()
        self._counts = xla.fallback_counts()
        above = Height.ABOVE_FIXES
        self.enter_context(ruled([aten._to_cpu.default], "XLA", self._to_cpu, above))
        self.enter_context(ruled([aten._to_copy.default], "XLA", self._to_copy, above))
        self.enter_context(hooked(targets.TO_HOST, self._to_host, above))

    def ops(self) -> collections.Counter[tuple[str, str]]:
        """By name and place."""
        self._note_ops(_UNKNOWN)
        return self._ops

    def _to_cpu(self, _op: OpOverload, stock: Kernel, tensors: Any) -> Any:
        return self._read(stock, tensors)

    def _to_copy(self, _op: OpOverload, stock: Kernel, source: Any, *options: Any) -> Any:
        leaves = is_on_xla(source) and any(
            isinstance(option, torch.device) and option.type == "cpu" for option in options
        )
        return self._read(stock, source, *options) if leaves else stock(source, *options)

    def _to_host(self, stock: Kernel, tensors: Any) -> Any:
        is_programs = not isinstance(tensors, OwnRead) and any(map(is_on_xla, tensors))
        return self._read(stock, tensors) if is_programs else stock(tensors)

    def _read(self, stock: Kernel, *values: Any) -> Any:
        if self._thread.is_reading:
            return stock(*values)
        place, before = _place(), self._graphs_run()
        is_for_an_op = self._note_ops(place)
        self._thread.is_reading = True
        try:
            return stock(*values)
        finally:
            self._thread.is_reading = False
            if not is_for_an_op:
                with self._lock:
                    self.reads[place] += 1
                    self.reads_that_computed[place] += self._graphs_run() > before

    def _note_ops(self, place: str) -> bool:
        """Whether an op is on its way to the host. It is counted before its operands are read."""
        with self._lock:
            before, self._counts = self._counts, xla.fallback_counts()
            new = {
                # It falls if the program clears torch_xla's counters.
                op: count - earlier if count > earlier else count
                for op, count in self._counts.items()
                if count != (earlier := before.get(op, 0))
            }
            # An op with no tensor operand is noticed late, and cannot be told from the running one.
            for op in new.keys() - {xla.ITEM}:
                self._ops[op, place if len(new) == 1 else _UNKNOWN] += new[op]
        return bool(new) and xla.ITEM not in new


def _place() -> str:
    if line := line_of(current_stack()):
        return f"at {line}"
    node: Any = current_autograd_node()
    return _UNKNOWN if node is None else f"in {node.name()}"
