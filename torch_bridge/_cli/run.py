"""Running an unchanged script or module with the fixes on."""

import atexit
import dataclasses
import multiprocessing
import runpy
import sys
from collections.abc import Callable
from pathlib import Path

from torch_bridge._diagnostics.run.usage import Usage
from torch_bridge._switch import enable


def run_program(program: str, args: list[str], *, module: bool, strict: bool, report: bool) -> None:
    """Run `program` as `python` would, or as `python -m`. Its `SystemExit` passes through."""
    # `torch_xla.launch` spawns new interpreters, and each unpickles its parent's settings.
    vars(multiprocessing.current_process())["_config"]["torch_bridge"] = _start(strict, report)
    sys.argv = [program, *args]
    if module:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = str(Path(program).resolve().parent)
        runpy.run_path(program, run_name="__main__")


@dataclasses.dataclass
class _StartsWhenUnpickled:
    strict: bool
    report: bool

    def __reduce__(self) -> tuple[Callable[..., "_StartsWhenUnpickled"], tuple[bool, bool]]:
        return _start, (self.strict, self.report)


def _start(strict: bool, report: bool) -> _StartsWhenUnpickled:
    if report:
        atexit.register(_print_report, Usage())
    enable(strict=strict)
    return _StartsWhenUnpickled(strict, report)


def _print_report(usage: Usage) -> None:
    sys.stdout.flush()
    process = multiprocessing.current_process().name
    sys.stderr.write(f"\ntorch_bridge report for {process}\n{usage.report()}\n")
