"""The command line: `doctor`, `ops` and `run`."""

import argparse
import importlib.util
from pathlib import Path

from torch_bridge._cli.doctor import doctor
from torch_bridge._cli.op_table import op_table
from torch_bridge._cli.run import run_program
from torch_bridge._switch import select_fixes


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m torch_bridge")
    commands = parser.add_subparsers(dest="command", required=True)
    check = commands.add_parser("doctor", help="check every fix on this machine's XLA device")
    check.add_argument("names", nargs="*", metavar="FIX", help="check only these")
    check.add_argument("--all-dtypes", action="store_true", help="every dtype, not the usual five")
    check.add_argument("-v", "--verbose", action="store_true", help="print every row")
    check.add_argument("--report", type=Path, metavar="FILE", help="write the JSON report here")
    commands.add_parser("ops", help="list the fixes")
    run = commands.add_parser("run", help="run a script or a module with the fixes on")
    run.add_argument("--strict", action="store_true", help="as `enable(strict=True)`")
    run.add_argument(
        "--report",
        action="store_true",
        help="at the end, print the fixes used, the trips to the host and why steps recompiled",
    )
    run.add_argument("-m", dest="module", action="store_true", help="SCRIPT names a module")
    # One list, as argparse would drop a `--` that follows the script.
    run.add_argument("script", nargs=argparse.PARSER, metavar="SCRIPT", help="and its arguments")
    options = parser.parse_args()

    if options.command == "ops":
        print(op_table())
        return 0
    if options.command == "run":
        program, *args = options.script
        if not options.module and not Path(program).is_file():
            parser.error(f"there is no script at {program}")
        # Only the top level, as to look inside a package would import it with the fixes off.
        package = program.partition(".")[0]
        if options.module and not (package and importlib.util.find_spec(package)):
            parser.error(f"there is no module named {program}")
    try:
        select_fixes(getattr(options, "names", None), None)
    except (ImportError, ValueError) as error:
        parser.error(str(error))
    if options.command == "doctor":
        if options.report and (options.report.is_dir() or not options.report.parent.is_dir()):
            parser.error(f"cannot write a report to {options.report}")
        choices = {"every_dtype": options.all_dtypes, "every_row": options.verbose}
        return 0 if doctor(options.names, report=options.report, **choices) else 1
    run_program(program, args, module=options.module, strict=options.strict, report=options.report)
    return 0
