"""The figures of a run, and the pages of architectures and libraries, as Markdown."""

import collections
import importlib.metadata
import itertools
import re
from collections.abc import Iterable, Sequence

from .results import CHECKS, SIDES, Result, Verdict

ARCHITECTURES = """\
# Architectures

Each architecture is from transformers, shrunk, and moved with `.to(device)`. Its loss and every
parameter's gradient are compared with eager CPU PyTorch's. The [parity checks](parity.md) write
this page.
"""
LIBRARIES = """\
# Libraries

Each program is a small one, written as for any device, and its results are compared with eager CPU
PyTorch's. All ran on the CPU plugin. The [parity checks](parity.md) write this page, and the
programs are in [`tests/parity/libraries`](../tests/parity/libraries). In an error, N stands for a
number. An op "on the host" runs on the CPU, which cuts the graph.
"""
PAGE_SIDES = {"stock": "Stock", "ours": "With the fixes"}
FIGURES = (
    "Wrong",
    "Raise",
    "Abort",
    "Broken",
    "Not tried",
    "Failing operators",
    "Leave the device",
)


def figures(results: Sequence[Result]) -> str:
    """The tables of docs/parity.md, with a row for each check and seed."""
    sides = [side for side in SIDES if any(result.side == side for result in results)]
    totals, details, notes = [], [], []
    for seed, check in itertools.product(sorted({result.seed for result in results}), CHECKS):
        found = [r for r in results if (r.seed, r.check) == (seed, check)]
        if not found:
            continue
        row, by_side = [f"`{check}`", str(seed)], [_of_side(found, side) for side in sides]
        totals.append([*row, *map(_total, by_side)])
        details.append([*row, *map(" / ".join, zip(*map(_counts, by_side), strict=True))])
        cells = [{(r.op, r.column) for r in part} for part in by_side if part]
        if unpaired := len(cells[0] ^ cells[-1]):
            notes.append(f"Cells of `{check}` on seed {seed} that only one side ran: {unpaired:,}.")
    parts = [
        "Cells that match the CPU:",
        _table(["Check", "Seed", *map(str.capitalize, sides)], totals),
        *notes,
        f"In detail, as {' / '.join(sides)}:",
        _table(["Check", "Seed", *FIGURES], details),
    ]
    if causes := _rows_of_causes([result for result in results if result.check == "models"]):
        heads = ["Side", "Seed", "Cause", "Count", "Architectures"]
        parts += ["The architectures that fail, by cause:", _table(heads, causes)]
    return "\n\n".join(parts)


def architectures_page(results: Sequence[Result]) -> str:
    """`results` are those of the models check."""
    shown = _of_lowest_seed(results)
    rows = [["All that match", *_totals(shown)], *_rows_of_outcomes(shown)]
    return f"{ARCHITECTURES}\n{_table(['Architecture', *PAGE_SIDES.values()], rows)}\n"


def libraries_page(results: Sequence[Result]) -> str:
    """`results` are those of the libraries check. The versions are those installed now."""
    shown = _of_lowest_seed(results)
    summary, sections = [], []
    for library in sorted({result.column for result in shown}):
        own = [result for result in shown if result.column == library]
        summary.append(
            [f"[{library}](#{library})", importlib.metadata.version(library), *_totals(own)]
        )
        table = _table(["Program", *PAGE_SIDES.values()], _rows_of_outcomes(own))
        sections.append(f"## {library}\n\n{table}\n")
    summary.append(["All that match", "", *_totals(shown)])
    table = _table(["Library", "Version", *PAGE_SIDES.values()], summary)
    return "\n".join([LIBRARIES, f"{table}\n", *sections])


def _of_lowest_seed(results: Sequence[Result]) -> list[Result]:
    seed = min(result.seed for result in results)
    return [result for result in results if result.seed == seed]


def _totals(results: Sequence[Result]) -> list[str]:
    return [_total(_of_side(results, side)) for side in PAGE_SIDES]


def _rows_of_outcomes(results: Sequence[Result]) -> list[list[str]]:
    verdicts = {(result.op, result.side): result.verdict for result in results}
    return [
        [f"`{name}`", *(_outcome(verdicts.get((name, side))) for side in PAGE_SIDES)]
        for name in sorted({result.op for result in results})
    ]


def _of_side(results: Sequence[Result], side: str) -> list[Result]:
    return [result for result in results if result.side == side]


def _counts(results: Sequence[Result]) -> list[str]:
    """The `FIGURES`, in their order."""
    tried = [result for result in results if result.verdict.tried]
    statuses = collections.Counter(result.verdict.status for result in results)
    counts = [
        *(statuses[status] for status in ("wrong", "raises", "aborts", "broken", "untried")),
        len({result.op for result in tried if not result.verdict.matches}),
        sum(bool(result.verdict.fallbacks) for result in tried),
    ]
    return [f"{count:,}" if results else "-" for count in counts]


def _total(results: Sequence[Result]) -> str:
    tried, matches = sum(r.verdict.tried for r in results), sum(r.verdict.matches for r in results)
    return f"{matches:,} of {tried:,}" if results else "not run"


def _rows_of_causes(results: Sequence[Result]) -> list[list[str]]:
    """Each architecture that fails is in one row, and the commonest causes come first."""
    groups = collections.defaultdict(list)
    for result in sorted(results, key=lambda result: result.op):
        if cause := _cause(result.verdict):
            groups[result.side, str(result.seed), cause].append(f"`{result.op}`")
    ordered = sorted(groups.items(), key=lambda group: (group[0][:2], -len(group[1])))
    return [[*key, str(len(names)), ", ".join(names)] for key, names in ordered]


def _cause(verdict: Verdict) -> str:
    """The first kind of trial that is wrong, since later ones follow from it, and any error."""
    wrong = [label for label, fault in verdict.faults.items() if fault.startswith("wrong")]
    errors = [fault for fault in verdict.faults.values() if not fault.startswith("wrong")]
    without_numbers = [re.sub(r"-?\b\d+\b", "N", error).replace("|", "/") for error in errors]
    return "; ".join([*(f"{label} differ" for label in wrong[:1]), *without_numbers])


def _outcome(verdict: Verdict | None) -> str:
    if verdict is None:
        return "not run"
    outcome = _cause(verdict) or ("matches" if verdict.matches else "not tried")
    on_host = ", ".join(f"`{op.removeprefix('aten::')}`" for op in verdict.fallbacks)
    return f"{outcome}; on the host: {on_host}" if on_host else outcome


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [heads, ["---"] * len(heads), *rows])
