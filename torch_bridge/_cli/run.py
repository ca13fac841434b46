"""Running an unchanged script with the fixes on."""

import dataclasses
import multiprocessing
import runpy
import sys
from collections.abc import Callable
from pathlib import Path

from torch_bridge._switch import enable


def run_script(script: str, args: list[str], *, strict: bool) -> None:
    """Run `script` as `python` would. Its `SystemExit` passes through."""
    enable(strict=strict)
    # `torch_xla.launch` spawns new interpreters, and each unpickles its parent's settings.
    vars(multiprocessing.current_process())["_config"]["torch_bridge"] = _EnablesWhenUnpickled(
        strict
    )
    sys.argv = [script, *args]
    sys.path[0] = str(Path(script).resolve().parent)
    runpy.run_path(script, run_name="__main__")


@dataclasses.dataclass
class _EnablesWhenUnpickled:
    strict: bool

    def __reduce__(self) -> tuple[Callable[[bool], "_EnablesWhenUnpickled"], tuple[bool]]:
        return _unpickle, (self.strict,)


def _unpickle(strict: bool) -> _EnablesWhenUnpickled:
    enable(strict=strict)
    return _EnablesWhenUnpickled(strict)
