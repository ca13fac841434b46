"""Checking every fix, and a few programs, on this machine's device."""

import contextlib
import json
import operator
import platform
import sys
import tempfile
from collections.abc import Iterator, Sequence
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, NamedTuple

from stablehlo.internal import Worker, WorkerLost
from torch_bridge._cli import checks
from torch_bridge._cli.checks import Outcome
from torch_bridge._dispatch.dtypes import dtype_name

_PACKAGES = ("xla-ops", "torch", "torch_xla", "jax", "jaxlib", "libtpu")


class Row(NamedTuple):
    name: str
    dtype: str
    stock: Outcome
    fixed: Outcome

    def __str__(self) -> str:
        verdict, shown = self.fixed.status.upper(), self.fixed.fault
        if self.fixed.status == "ok":
            verdict = "ok" if self.stock.status == "ok" else "fixed"
            stock = self.stock.fault or (self.stock.left_device and "runs on the host")
            shown = f"stock {stock}" if stock else ""
        return f"{self.name:<32} {self.dtype:<10} {verdict:<8} {shown[:100]}".rstrip()


def doctor(
    names: Sequence[str], *, every_dtype: bool, every_row: bool, report: Path | None
) -> bool:
    """Print a summary, write the report, and say whether every fixed result is right."""
    installed = {d.name.replace("torch-xla", "torch_xla"): d.version for d in distributions()}
    versions = {package: installed[package] for package in _PACKAGES if package in installed}
    print(", ".join(f"{package} {version}" for package, version in versions.items()))
    with contextlib.closing(Worker(operator.call)) as worker:  # XLA ends the process on some faults
        device = worker.call(checks.start_device)
        print(f"XLA device: {device['kind']}", flush=True)
        rows = list(_rows(worker, names or list(checks.subjects()), every_dtype))
        with contextlib.suppress(WorkerLost):
            worker.call(sys.exit)  # lets the runtime release the device

    failures = [row for row in rows if row.fixed.status != "ok"]
    if shown := rows if every_row or names else failures:
        print("", *shown, sep="\n")
    stock, fixed = sum(row.stock.status == "ok" for row in rows), len(rows) - len(failures)
    print(f"\nOf {len(rows)} checks, stock passes {stock} and fixed passes {fixed}.")
    print("A check passes if it gives the CPU's result and runs no op on the host.")
    report = report or Path(tempfile.mkdtemp(prefix="xla-ops-")) / "doctor.json"
    machine = {"versions": {"python": platform.python_version(), **versions}}
    contents = {**machine, "device": device, "checks": list(map(_as_record, rows))}
    report.write_text(json.dumps(contents, indent=1))
    print(f"The full report is in {report}")
    return not failures


def _check(worker: Worker, name: str, every_dtype: bool, fixed: bool) -> list[Outcome] | None:
    try:
        return worker.call(checks.check, name, every_dtype, fixed)
    except WorkerLost:
        worker.call(checks.start_device)
        return None


def _rows(worker: Worker, names: Sequence[str], every_dtype: bool) -> Iterator[Row]:
    for done, name in enumerate(names):
        if sys.stderr.isatty():
            print(f"\r\033[K{done}/{len(names)} {name}", end="", file=sys.stderr, flush=True)
        elif done and done % 25 == 0:
            print(f"{done}/{len(names)}", file=sys.stderr, flush=True)
        dtypes = checks.dtypes_of(checks.subjects()[name], every_dtype)
        aborted = [Outcome("aborts the process")] * len(dtypes)
        stock, fixed = (_check(worker, name, every_dtype, on) or aborted for on in (False, True))
        for dtype, *outcomes in zip(dtypes, stock, fixed, strict=True):
            yield Row(name, dtype_name(dtype), *outcomes)
    if sys.stderr.isatty():
        print("\r\033[K", end="", file=sys.stderr, flush=True)


def _as_record(row: Row) -> dict[str, Any]:
    sides = {"stock": row.stock, "fixed": row.fixed}
    outcomes = {side: {"status": o.status, "fault": o.fault} for side, o in sides.items()}
    return {"name": row.name, "dtype": row.dtype, **outcomes}
