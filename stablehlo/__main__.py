"""The command line: `python -m stablehlo export`."""

import argparse
import sys
from pathlib import Path

from stablehlo import export
from stablehlo._lowering import PLATFORMS
from stablehlo._notation import parse_arguments


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m stablehlo")
    commands = parser.add_subparsers(dest="command", required=True)
    _add_export(commands.add_parser("export", help="write an op of xla_ops as StableHLO"))
    options = parser.parse_args(argv)
    try:
        return options.run(options)
    except (ImportError, OSError, TypeError, ValueError) as error:
        parser.exit(2, f"{parser.prog} {options.command}: error: {error}\n")


def _add_export(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", metavar="OP", help="a function of xla_ops, such as nan_to_num")
    parser.add_argument(
        "arguments",
        nargs="+",
        metavar="ARGUMENT",
        help="an array such as 'float32[4,8]', a constant such as 1, or NAME=either",
    )
    parser.add_argument("--platform", choices=PLATFORMS, default="cpu")
    parser.add_argument("--portable", action="store_true", help="a portable artifact, not text")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="instead of stdout")
    parser.set_defaults(run=_export)


def _export(options: argparse.Namespace) -> int:
    if options.portable and not options.output:
        raise ValueError("a portable artifact is binary; name a file with --output")
    args, kwargs = parse_arguments(options.arguments)
    module = export(
        options.op, *args, platform=options.platform, portable=options.portable, **kwargs
    )
    if options.output:
        options.output.write_bytes(module if options.portable else module.encode())
    else:
        print(module, end="")
    return 0


if __name__ == "__main__":
    sys.exit(main())
