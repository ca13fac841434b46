"""Compare the XLA device with eager CPU PyTorch, with the fixes and without them."""

import argparse
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from . import report
from .expectations import recorded
from .results import CHECKS, SIDES, Result, read_results

# By option, the check whose results make a page, and what writes it.
PAGES = {
    "architectures": ("models", report.architectures_page),
    "libraries": ("libraries", report.libraries_page),
}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tests.parity", description=__doc__)
    add = parser.add_argument
    add("checks", nargs="*", metavar="CHECK", help=f"{', '.join(CHECKS)}; all by default")
    add("--ops", type=re.compile, default=".*", help="a regular expression for whole names")
    add("--columns", type=lambda text: text.split(","), help="between commas; all by default")
    add("--cells", type=Path, metavar="FILE", help="only these: lines of operator, tab, column")
    add("--seed", type=int, default=0, help="picks the samples, and where edge values go")
    add("--only", choices=SIDES, help="run one side; both by default")
    add("--jobs", type=int, default=1, metavar="N", help="worker processes")
    add("--memory", type=float, default=8, metavar="GIB", help="a worker's data limit; 8 GiB")
    add("--fast-compile", action="store_true", help="quicker, with unoptimised machine code")
    add("--out", type=Path, metavar="FILE", help="write a JSON line for each cell as it ends")
    add("--saved", type=Path, nargs="+", metavar="FILE", help="run nothing; read files of --out")
    add("--architectures", type=Path, metavar="FILE", help="write the models' results as Markdown")
    add("--libraries", type=Path, metavar="FILE", help="write the libraries' results as Markdown")
    add("-v", "--verbose", action="store_true", help="print failing inputs")
    options = parser.parse_args()
    for name in options.checks:
        if name not in CHECKS:
            parser.error(f"there is no check {name!r}; there are {', '.join(CHECKS)}")
    for path in filter(None, [options.cells, *(options.saved or [])]):
        if not path.is_file():
            parser.error(f"there is no file {path}")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    if options.saved and options.out:
        parser.error("--saved runs nothing, so there is nothing for --out to write")
    options.checks = list(dict.fromkeys(options.checks or CHECKS))
    options.sides = [options.only] if options.only else SIDES
    return options


def selection(options: argparse.Namespace) -> Callable[[str, str], bool]:
    """Whether the options select an operator in a column."""
    lines = options.cells.read_text().splitlines() if options.cells else []
    listed = {tuple(line.split("\t")[:2]) for line in lines}
    return lambda op, column: bool(
        options.ops.fullmatch(op)
        and (not options.columns or column in options.columns)
        and (not options.cells or (op, column) in listed)
    )


def saved_results(options: argparse.Namespace) -> Iterator[Result]:
    selected = selection(options)
    for result in read_results(options.saved):
        wanted = result.check in options.checks and result.side in options.sides
        if wanted and selected(result.op, result.column):
            yield result


def new_results(options: argparse.Namespace) -> Iterator[Result]:
    # These import torch, which reading saved results can do without.
    from .checks import cells_of
    from .runner import run_cells, set_environment

    set_environment(fast_compile=options.fast_compile)
    try:
        every = [cells_of(check) for check in options.checks]
    except ModuleNotFoundError as error:
        sys.exit(f"{error}; install the extras `dev` and `libraries`, or name other checks")
    columns = dict.fromkeys(cell.column for cells in every for cell in cells)
    for name in options.columns or ():
        if name not in columns:
            sys.exit(f"these checks have no column {name!r}; they have {', '.join(columns)}")
    selected = selection(options)
    checks = [[cell for cell in cells if selected(cell.op, cell.column)] for cells in every]
    with open(options.out or os.devnull, "w") as out:
        for result in run_cells(
            list(filter(None, checks)),
            options.sides,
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
    for result in saved_results(options) if options.saved else new_results(options):
        results.append(result)
        for surprise in expected.surprises(result):
            surprises += 1
            print(result.op, result.column, surprise, sep="\t", flush=True)
    if not results:
        return "no cell fits these options"
    print(f"\n{report.figures(results)}", flush=True)

    by_check = {name: [r for r in results if r.check == name] for name in CHECKS}
    for check, found in by_check.items():
        if found and not any(result.verdict.tried for result in found):
            return f"no cell of {check} could be tried. {found[0].verdict.first_fault}"
    for option, (check, page) in PAGES.items():
        if path := getattr(options, option):
            if not by_check[check]:
                return f"--{option} needs results of the {check} check"
            path.write_text(page(by_check[check]))
    return f"unexpected results: {surprises}, listed above the figures" if surprises else 0


if __name__ == "__main__":
    sys.exit(main())
