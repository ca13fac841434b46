"""What came of a cell, and its line in a results file."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

CHECKS = ("sweep", "wide", "modes", "models", "libraries", "programs")
SIDES = ("ours", "stock")


class Verdict(NamedTuple):
    """How one cell went.

    Attributes:
        status: "match", "wrong", "raises", "aborts", "untried" if the CPU took no trial, or
            "broken" if the harness itself raised.
        faults: The first fault of each kind of trial.
        fallbacks: The ops that ran on the host.
    """

    status: str
    faults: dict[str, str]
    fallbacks: list[str]

    @property
    def tried(self) -> bool:
        return self.status != "untried"

    @property
    def matches(self) -> bool:
        return self.status == "match"

    @property
    def first_fault(self) -> str:
        return next((f"[{label}] {fault}" for label, fault in self.faults.items()), "")


class Result(NamedTuple):
    check: str
    op: str
    column: str
    side: str
    seed: int
    verdict: Verdict

    def to_json(self) -> str:
        row = {"op": self.op, "column": self.column, **self.verdict._asdict()}
        return json.dumps({**row, "check": self.check, "side": self.side, "seed": self.seed})

    @classmethod
    def from_json(cls, line: str) -> "Result":
        row = json.loads(line)
        verdict = Verdict(row["status"], row["faults"], row["fallbacks"])
        return cls(row["check"], row["op"], row["column"], row["side"], row["seed"], verdict)


def read_results(paths: Iterable[Path]) -> list[Result]:
    """A later result for a cell replaces an earlier one, so a rerun of a few cells amends a run."""
    results = (Result.from_json(line) for path in paths for line in path.read_text().splitlines())
    return list({(r.op, r.column, r.side, r.seed): r for r in results}.values())
