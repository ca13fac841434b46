"""What a process used: which fixes, which ops on the host, and how many compilations."""

import collections
import contextlib
import sys
import textwrap
import traceback
from collections.abc import Callable
from typing import Any

import torch

from torch_bridge._diagnostics.sites import is_users
from torch_bridge._dispatch.kernels import ruled
from torch_bridge._dispatch.patching import hooked
from torch_bridge._dispatch.rules import fixes_used
from torch_bridge._dispatch.stacks import Height
from torch_bridge._runtime import targets, xla
from torch_bridge._runtime.dispatcher import current_autograd_node
from torch_bridge._switch import all_fixes

_ITEM = "aten::_local_scalar_dense"
_UNKNOWN = "at an unknown line"


class Usage(contextlib.ExitStack):
    """Counts until it is closed. Make it before the process first calls `enable()`.

    It is no dispatch mode, which would slow every op and turn off torch.compile.
    """

    def __init__(self) -> None:
        super().__init__()
        self._metrics = xla.torch_xla().debug.metrics
        fixes_used.clear()
        self._counts = self._host_counts()
        self._on_host: collections.Counter[tuple[str, str]] = collections.Counter()

        def fetch(stock: Callable[..., Any], *args: Any) -> Any:
            """torch_xla counts an op that it runs on the host, then fetches its operands."""
            self._note_host_ops(_place())
            return stock(*args)

        to_cpu, beneath = [torch.ops.aten._to_cpu.default], Height.BENEATH_FIXES
        self.enter_context(ruled(to_cpu, "XLA", lambda _, *values: fetch(*values), beneath))
        # The fix `read_back` fetches this way instead.
        self.enter_context(hooked(targets.TO_HOST, fetch, beneath))

    def report(self) -> str:
        self._note_host_ops(_UNKNOWN)
        fixes = ", ".join(sorted(name for name in fixes_used if not all_fixes()[name].guard))
        compiled = self._metrics.metric_data("CompileTime")
        lines = [
            *textwrap.wrap(f"Fixes used: {fixes or 'none'}", 96, subsequent_indent="  "),
            f"Ops that ran on the host:{'' if self._on_host else ' none'}",
            *(f"  {op}, {n}x, {place}" for (op, place), n in self._on_host.most_common()),
            f"Graphs compiled: {compiled[0] if compiled else 0}",
        ]
        return "\n".join(lines)

    def _host_counts(self) -> dict[str, int]:
        names = self._metrics.executed_fallback_ops()
        return {name: self._metrics.counter_value(name) or 0 for name in names}

    def _note_host_ops(self, place: str) -> None:
        before, self._counts = self._counts, self._host_counts()
        new = {}
        for op, count in self._counts.items():
            earlier = before.get(op, 0)
            if count != earlier:
                new[op] = count - earlier if count > earlier else count  # the program cleared it
        # An op with no tensor operand is noticed late, and cannot be told from the running one.
        for op in new.keys() - {_ITEM}:
            self._on_host[op, place if len(new) == 1 else _UNKNOWN] += new[op]


def _place() -> str:
    node: Any = current_autograd_node()
    if node is not None:
        return f"in {node.name()}"
    frames = (pair for pair in traceback.walk_stack(sys._getframe()) if is_users(pair[0]))
    return next((f"at {frame.f_code.co_filename}:{line}" for frame, line in frames), _UNKNOWN)
