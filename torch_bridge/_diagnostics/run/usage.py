"""The report of a process: its fixes, its trips to the host and its compiles."""

import collections
import contextlib
import textwrap
from collections.abc import Iterator

from torch_bridge._diagnostics.run.changes import Change, Kind
from torch_bridge._diagnostics.run.compiles import BACKWARD, Compiles, Recompile
from torch_bridge._diagnostics.run.effects import Effects
from torch_bridge._diagnostics.run.trips import Trips
from torch_bridge._switch import all_fixes

_LISTED_ROWS = 10
_LISTED_VALUES = 4
_HEADINGS: dict[Kind, str] = {
    "shape": "a shape changed",
    "dtype": "a dtype changed",
    "number": "a number changed",
    "path": "the path changed",
    "growth": "the graph grew",
    "buffers": "other buffers were reused or sharded",
}


class Usage(contextlib.ExitStack):
    """Counts until it is closed. Make it before the process first calls `enable()`.

    It is no dispatch mode, which would change some ops and turn off torch.compile.
    """

    def __init__(self) -> None:
        super().__init__()
        self._effects = self.enter_context(Effects())
        self._compiles = compiles = self.enter_context(Compiles())
        self._trips = self.enter_context(Trips(lambda: compiles.thread.graphs_run))

    def report(self) -> str:
        fixes = ", ".join(sorted(f for f in self._effects.fixes if not all_fixes()[f].guard))
        ops = [f"{op}, {n}x, {place}" for (op, place), n in self._trips.ops().most_common()]
        recompiles = self._compiles.recompiles()
        known = len(recompiles) if self._compiles.can_explain else "not known on this build"
        lines = [
            *textwrap.wrap(f"Fixes used: {fixes or 'none'}", 96, subsequent_indent="  "),
            *_section(f"Ops that ran on the host:{'' if ops else ' none'}", ops),
            *_section(f"Read-backs: {self._trips.reads.total() or 'none'}", list(self._reads())),
            f"Graphs compiled: {self._compiles.count()}",
            *_section(f"Recompiles: {known or 'none'}", list(_causes(recompiles))),
        ]
        return "\n".join(lines)

    def _reads(self) -> Iterator[str]:
        for place, count in self._trips.reads.most_common():
            computed = self._trips.reads_that_computed[place]
            yield f"{count}x {place}" + f"; {computed} ran a graph" * bool(computed)


def _section(heading: str, rows: list[str]) -> list[str]:
    if len(rows) > _LISTED_ROWS + 1:
        rows = [*rows[:_LISTED_ROWS], f"and {len(rows) - _LISTED_ROWS} more"]
    return [heading, *(textwrap.indent(row, "  ") for row in rows)]


def _causes(recompiles: list[Recompile]) -> Iterator[str]:
    groups: dict[tuple[Kind, str], list[tuple[Recompile, Change]]] = collections.defaultdict(list)
    for recompile in recompiles:
        for change in recompile.changes:
            groups[change.kind, change.line].append((recompile, change))
    for (kind, line), group in sorted(groups.items(), key=lambda item: -len(item[1])):
        [(text, _)] = collections.Counter(c.text for _, c in group).most_common(1)
        values = list(dict.fromkeys(v for _, c in group if c.text == text for v in c.values))
        if len(values) > _LISTED_VALUES:
            values[_LISTED_VALUES - 1 : -1] = ["..."]
        shown = " -> ".join(value if len(value) <= 40 else f"{value[:37]}..." for value in values)
        last = group[-1][0]
        count = len({id(recompile) for recompile, _ in group})
        when = f", last in step {last.run} of {last.step.runs}" * (last.step.runs > 1)
        place = f"{'in' if line.startswith(BACKWARD) else 'at'} {line}"
        yield f"{count}x {_HEADINGS[kind]} {place}{when}\n  {text.replace('{}', shown)}"
