"""Compare the XLA device with eager CPU PyTorch, with the fixes and without them."""

import argparse
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from . import report
from .cells import Cell
from .checks import CHECKS, COLUMNS, cells_of
from .expectations import recorded
from .results import SIDES, Result, read_results
from .runner import run_cells
from .workers import SetUpError


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tests.parity", description=__doc__)
    add = parser.add_argument
    add("checks", nargs="*", metavar="CHECK", help=f"{', '.join(CHECKS)}; all by default")
    add("--ops", type=re.compile, default=".*", help="a regular expression for whole names")
    add("--columns", type=lambda text: text.split(","), default=COLUMNS, help="between commas")
    add("--cells", type=Path, metavar="FILE", help="only these: lines of operator, tab, column")
    add("--seed", type=int, default=0, help="picks the samples, and where edge values go")
    add("--only", choices=SIDES, help="run one side; both by default")
    add("--jobs", type=int, default=1, metavar="N", help="worker processes")
    add("--memory", type=float, default=8, metavar="GIB", help="a worker's data limit; 8 GiB")
    add("--out", type=Path, metavar="FILE", help="write a JSON line for each cell as it ends")
    add("--saved", type=Path, nargs="+", metavar="FILE", help="run nothing; read files of --out")
    add("--architectures", type=Path, metavar="FILE", help="write the models' results as Markdown")
    add("-v", "--verbose", action="store_true", help="print failing inputs")
    options = parser.parse_args()
    for kind, given, known in (
        ("check", options.checks, CHECKS),
        ("column", options.columns, COLUMNS),
    ):
        for name in given:
            if name not in known:
                parser.error(f"there is no {kind} {name!r}; there are {', '.join(known)}")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    if options.saved and options.out:
        parser.error("--saved runs nothing, so there is nothing for --out to write")
    return options


def chosen_cells(options: argparse.Namespace) -> dict[str, list[Cell]]:
    """The cells that the options select, for each check that has any."""
    lines = options.cells.read_text().splitlines() if options.cells else []
    listed = {tuple(line.split("\t")[:2]) for line in lines}
    chosen = {
        check: [
            cell
            for column in CHECKS[check]
            if column in options.columns
            for cell in cells_of(column)
            if options.ops.fullmatch(cell.op)
            if not options.cells or (cell.op, column) in listed
        ]
        for check in options.checks or CHECKS
    }
    return {check: cells for check, cells in chosen.items() if cells}


def results_of(checks: list[list[Cell]], options: argparse.Namespace) -> Iterator[Result]:
    sides = [options.only] if options.only else SIDES
    if options.saved:
        wanted = {(cell.op, cell.column) for cells in checks for cell in cells}
        saved = read_results(options.saved)
        yield from (r for r in saved if r.side in sides and (r.op, r.column) in wanted)
        return
    with open(options.out or os.devnull, "w") as out:
        for result in run_cells(
            checks,
            sides,
            seed=options.seed,
            jobs=options.jobs,
            gibibytes=options.memory,
            verbose=options.verbose,
        ):
            print(result.to_json(), file=out, flush=True)
            yield result


def main() -> int | str:
    options = parse_options()
    expected = recorded()
    results, surprises = [], 0
    for result in results_of(list(chosen_cells(options).values()), options):
        results.append(result)
        for surprise in expected.surprises(result):
            surprises += 1
            print(result.op, result.column, surprise, sep="\t", flush=True)
    if not results:
        return "no cell fits these options"
    print(f"\n{report.figures(results, CHECKS)}", flush=True)

    by_check = {name: [r for r in results if r.column in CHECKS[name]] for name in CHECKS}
    for check, found in by_check.items():
        if found and not any(result.verdict.tried for result in found):
            return f"no cell of {check} could be tried. {found[0].verdict.first_fault}"
    if options.architectures:
        if not by_check["models"]:
            return "--architectures needs results of the models check"
        options.architectures.write_text(report.architectures_page(by_check["models"]))
    return f"unexpected results: {surprises}, listed above the figures" if surprises else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except SetUpError as error:
        sys.exit(f"{error}\na worker could not be set up")
