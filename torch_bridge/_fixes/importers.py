"""Reaching the modules that imported a function by name before it was hooked."""

import contextlib
import pkgutil
import sys
from types import ModuleType


def rebound(target: str) -> contextlib.ExitStack:
    """Give them the hooked function with the dotted name `target`, until the result is closed."""
    hooked, name = pkgutil.resolve_name(target), target.rpartition(".")[2]
    original, undo = getattr(hooked, "__wrapped__", hooked), contextlib.ExitStack()
    for module in list(sys.modules.values()):
        # Other kinds of module may import something when they are looked at.
        if type(module) is ModuleType and vars(module).get(name) is original:
            setattr(module, name, hooked)
            undo.callback(setattr, module, name, original)
    return undo
