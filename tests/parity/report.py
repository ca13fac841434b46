"""The figures of a run, and the page of architectures, as Markdown."""

import collections
import itertools
from collections.abc import Iterable, Sequence

from .results import CHECKS, SIDES, Result, Verdict

ARCHITECTURES = """\
# Architectures

Each architecture is from transformers, shrunk, and moved with `.to(device)`. Its loss and every
parameter's gradient are compared with eager CPU PyTorch's. The [parity checks](parity.md) write
this page.
"""
FIGURES = ("Cells", "Match", "Wrong", "Raise", "Abort", "Failing operators", "Leave the device")
OUTCOMES = {"match": "matches", "wrong": "differs", "untried": "not tried"}


def figures(results: Sequence[Result]) -> str:
    """A row for each check and seed, with each figure for every side that was run."""
    sides = [side for side in SIDES if any(result.side == side for result in results)]
    rows = []
    for seed, check in itertools.product(sorted({result.seed for result in results}), CHECKS):
        if found := [r for r in results if (r.seed, r.check) == (seed, check)]:
            counts = [_counts([r for r in found if r.side == side]) for side in sides]
            rows.append([check, str(seed), *map(" / ".join, zip(*counts, strict=True))])
    return f"Figures: {' / '.join(sides)}\n\n{_table(['Check', 'Seed', *FIGURES], rows)}"


def architectures_page(results: Sequence[Result]) -> str:
    """`results` are those of the models check. Of several seeds, the lowest is shown."""
    seed = min(result.seed for result in results)
    verdicts = {(r.op, r.side): r.verdict for r in results if r.seed == seed}
    names = sorted({name for name, _ in verdicts})
    sides = ("stock", "ours")
    rows = [[f"`{name}`", *(_outcome(verdicts.get((name, s))) for s in sides)] for name in names]
    totals = [_total([v for (_, side), v in verdicts.items() if side == s]) for s in sides]
    table = _table(["Architecture", "Stock", "With the fixes"], [["All", *totals], *rows])
    return f"{ARCHITECTURES}\n{table}\n"


def _counts(results: Sequence[Result]) -> list[str]:
    """The `FIGURES`, in their order."""
    tried = [result for result in results if result.verdict.tried]
    statuses = collections.Counter(result.verdict.status for result in tried)
    counts = [
        len(tried),
        *(statuses[status] for status in ("match", "wrong", "raises", "aborts")),
        len({result.op for result in tried if not result.verdict.matches}),
        sum(bool(result.verdict.fallbacks) for result in tried),
    ]
    return [f"{count:,}" if results else "-" for count in counts]


def _total(verdicts: Sequence[Verdict]) -> str:
    tried, matches = sum(v.tried for v in verdicts), sum(v.matches for v in verdicts)
    return f"{matches} of {tried} match" if verdicts else "not run"


def _outcome(verdict: Verdict | None) -> str:
    if verdict is None:
        return "not run"
    outcome = OUTCOMES.get(verdict.status, verdict.status)
    on_host = ", ".join(f"`{op.removeprefix('aten::')}`" for op in verdict.fallbacks)
    return f"{outcome}; on the host: {on_host}" if on_host else outcome


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [heads, ["---"] * len(heads), *rows])
