"""Running an unchanged script with the fixes on."""

import multiprocessing
import runpy
import sys
from collections.abc import Callable
from pathlib import Path

from torch_bridge._switch import enable


def run_script(script: str, args: list[str]) -> None:
    """Run `script` as `python` would. Its `SystemExit` passes through."""
    enable()
    # `torch_xla.launch` spawns new interpreters, and each unpickles its parent's settings.
    vars(multiprocessing.current_process())["_config"]["torch_bridge"] = _EnablesWhenUnpickled()
    sys.argv = [script, *args]
    sys.path[0] = str(Path(script).resolve().parent)
    runpy.run_path(script, run_name="__main__")


class _EnablesWhenUnpickled:
    def __reduce__(self) -> tuple[Callable[[], "_EnablesWhenUnpickled"], tuple[()]]:
        return _unpickle, ()


def _unpickle() -> _EnablesWhenUnpickled:
    enable()
    return _EnablesWhenUnpickled()
