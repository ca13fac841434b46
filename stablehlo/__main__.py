"""The command line: `python -m stablehlo export` and `check`."""

import argparse
import contextlib
import functools
import sys
from pathlib import Path

import jax

from stablehlo import export, load
from stablehlo._lowering import PLATFORMS
from stablehlo._notation import parse_arguments
from stablehlo._tpu_check.check import DTYPES, Case, Check, op_cases
from stablehlo._tpu_check.compiler import TOPOLOGIES, compile_for_chip, libtpu_version
from stablehlo._worker import Worker


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m stablehlo")
    commands = parser.add_subparsers(dest="command", required=True)
    _add_export(commands.add_parser("export", help="write an op of xla_ops as StableHLO"))
    _add_check(commands.add_parser("check", help="compile the ops for TPUs, without a TPU"))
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


def _add_check(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("ops", nargs="*", metavar="OP", help="functions of xla_ops; by default all")
    add("--chips", nargs="+", choices=TOPOLOGIES, default=list(TOPOLOGIES))
    add("--dtypes", nargs="+", choices=DTYPES, default=DTYPES, metavar="DTYPE", help="default: all")
    add("--size", type=int, default=16, help="the side of a square input; default: %(default)s")
    add("--gradients", action="store_true", help="compile each op's gradient too")
    add("--modules", nargs="+", type=Path, metavar="FILE", help="StableHLO files, in place of ops")
    add("--allow", nargs="+", default=[], metavar="OP:DTYPE", help="rejections that do not fail")
    add(
        "--max-seconds",
        type=float,
        default=20,
        help="a longer compile fails, and is stopped at ten times this; default: %(default)s",
    )
    parser.set_defaults(run=_check)


def _check(options: argparse.Namespace) -> int:
    if options.max_seconds < 1:
        raise ValueError(f"--max-seconds must be at least 1, got {options.max_seconds}")
    if options.modules and (options.ops or options.gradients):
        raise ValueError("--modules takes the place of OP and --gradients")
    if options.modules:
        rows = iter([(f.name, [Case("module", load(f.read_bytes()))]) for f in options.modules])
    else:
        rows = op_cases(options.ops, options.dtypes, options.size, options.gradients)
    print(f"jax {jax.__version__}, libtpu {libtpu_version()}; compiled only, nothing runs\n")
    with contextlib.closing(Worker(compile_for_chip)) as worker:
        compiler = functools.partial(worker.call, timeout=10 * options.max_seconds)
        check = Check(compiler, options.chips, options.max_seconds, options.allow)
        return 0 if check.run(rows) else 1


if __name__ == "__main__":
    sys.exit(main())
