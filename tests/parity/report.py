"""The figures of a run, and the page of architectures, as Markdown."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from .results import SIDES, Result, Verdict

ARCHITECTURES = """\
# Architectures

Each architecture is from transformers, shrunk, and moved with `.to(device)`. Its loss and every
parameter's gradient are compared with eager CPU PyTorch's. The [parity checks](parity.md) write
this page.
"""
OUTCOMES = {"match": "matches", "wrong": "differs", "untried": "not tried"}


def figures(results: Sequence[Result], checks: Mapping[str, Collection[str]]) -> str:
    """A row for each check and seed. `checks` gives the columns of each check."""
    rows = []
    for seed in sorted({result.seed for result in results}):
        for check, columns in checks.items():
            found = [r for r in results if r.seed == seed and r.column in columns]
            if found:
                ours, stock = (_counts([r.verdict for r in found if r.side == s]) for s in SIDES)
                rows.append([check, str(seed), *ours, *stock])
    heads = ["Cells", "Match", "Leave the device", "Stock: cells", "Match", "Leave the device"]
    return _table(["Check", "Seed", *heads], rows)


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


def _counts(verdicts: Sequence[Verdict]) -> list[str]:
    tried = [verdict for verdict in verdicts if verdict.tried]
    counts = len(tried), sum(v.matches for v in tried), sum(bool(v.fallbacks) for v in tried)
    return [f"{count:,}" if verdicts else "" for count in counts]


def _total(verdicts: Sequence[Verdict]) -> str:
    cells, matches, _ = _counts(verdicts)
    return f"{matches} of {cells} match" if verdicts else "not run"


def _outcome(verdict: Verdict | None) -> str:
    if verdict is None:
        return "not run"
    outcome = OUTCOMES.get(verdict.status, verdict.status)
    on_host = ", ".join(f"`{op.removeprefix('aten::')}`" for op in verdict.fallbacks)
    return f"{outcome}; on the host: {on_host}" if on_host else outcome


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [heads, ["---"] * len(heads), *rows])
