"""The command line: `doctor`, `ops` and `run`."""

import argparse
from pathlib import Path

from torch_bridge._cli.doctor import doctor
from torch_bridge._cli.op_table import op_table
from torch_bridge._cli.run import run_script
from torch_bridge._switch import select_fixes


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m torch_bridge")
    commands = parser.add_subparsers(dest="command", required=True)
    check = commands.add_parser("doctor", help="check every fix on this machine's XLA device")
    check.add_argument("names", nargs="*", metavar="FIX", help="check only these")
    check.add_argument("--all-dtypes", action="store_true", help="every dtype, not the usual five")
    commands.add_parser("ops", help="list the fixes")
    run = commands.add_parser("run", help="run a script with the fixes on")
    run.add_argument("--strict", action="store_true", help="as `enable(strict=True)`")
    # One list, as argparse would drop a `--` that follows the script.
    run.add_argument("script", nargs=argparse.PARSER, metavar="SCRIPT", help="and its arguments")
    options = parser.parse_args()

    if options.command == "ops":
        print(op_table())
        return 0
    if options.command == "run" and not Path(options.script[0]).is_file():
        parser.error(f"there is no script at {options.script[0]}")
    try:
        select_fixes(getattr(options, "names", None), None)
    except (ImportError, ValueError) as error:
        parser.error(str(error))
    if options.command == "doctor":
        return 0 if doctor(options.names, options.all_dtypes) else 1
    run_script(options.script[0], options.script[1:], strict=options.strict)
    return 0
