"""The faults and fallbacks that are known, and what a result holds beyond them."""

import functools
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from .results import Result

KNOWN_FAULTS = Path(__file__).with_name("known_faults.tsv")
HOST_OPS = Path(__file__).with_name("host_ops.txt")


class KnownFault(NamedTuple):
    """A cell that must fail on `seeds` (on all, if None)."""

    op: str
    column: str
    seeds: frozenset[int] | None
    reason: str

    @classmethod
    def parse(cls, line: str) -> "KnownFault":
        fields = line.split("\t")
        if len(fields) != 4 or not all(fields):
            raise ValueError(f"expected operator, column, seeds and reason between tabs: {line!r}")
        op, column, seeds, reason = fields
        numbers = None if seeds == "all" else frozenset(map(int, seeds.split(",")))
        return cls(op, column, numbers, reason)


class Expectations(NamedTuple):
    """`host_ops` maps an op that may leave the device to its note, which may be empty."""

    faults: list[KnownFault]
    host_ops: dict[str, str]

    def known_fault(self, op: str, column: str, seed: int) -> KnownFault | None:
        for fault in self.faults:
            on_this_seed = fault.seeds is None or seed in fault.seeds
            if (fault.op, fault.column) == (op, column) and on_this_seed:
                return fault
        return None

    def with_bound(self, bound: Collection[str]) -> "Expectations":
        """The same, but these ops may leave the device only where a note says why."""
        kept = {op: note for op, note in self.host_ops.items() if note or op not in bound}
        return self._replace(host_ops=kept)

    def surprises(self, result: Result) -> Iterator[str]:
        """The reasons for which `result` fails the run. Stock may fail; the harness may not."""
        verdict = result.verdict
        if verdict.status == "broken":
            yield verdict.first_fault
            return
        if result.side != "ours":
            return
        known = self.known_fault(result.op, result.column, result.seed)
        if verdict.tried and not verdict.matches and not known:
            yield verdict.first_fault
        if known and verdict.status != ("raises" if known.reason.startswith("Raises") else "wrong"):
            yield f"is in {KNOWN_FAULTS.name}, but its status is now {verdict.status}"
        if unlisted := [op for op in verdict.fallbacks if op not in self.host_ops]:
            yield f"leaves the device for {', '.join(unlisted)}; see {HOST_OPS.name}"


@functools.cache
def recorded() -> Expectations:
    """The expectations in the two data files."""
    host_ops = (line.partition("\t") for line in _entries(HOST_OPS))
    return Expectations(
        [KnownFault.parse(line) for line in _entries(KNOWN_FAULTS)],
        {op if "::" in op else f"aten::{op}": note for op, _, note in host_ops},
    )


def _entries(path: Path) -> list[str]:
    return [line for line in path.read_text().splitlines() if line and not line.startswith("#")]
