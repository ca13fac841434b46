"""The one wrapper that we put in place of a function of torch or torch_xla."""

import contextlib
import functools
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

from torch_bridge._dispatch import stacks
from torch_bridge._dispatch.stacks import Call, Height, Layer, Stack
from torch_bridge._runtime.frames import passed_over, uncompiled

_wrappers: dict[str, "_Wrapper"] = {}


def add_hook(target: str, layer: Layer, height: Height, name: str = "") -> contextlib.ExitStack:
    """Put `layer` around the function with the dotted name `target`, until the result is closed."""
    path, _, attribute = target.rpartition(".")
    owner = pkgutil.resolve_name(path)
    with stacks.lock:
        known, found = _wrappers.get(target), getattr(owner, attribute)
        if known is None or not (known.is_in_use or known.original is found):
            known = _wrappers[target] = _Wrapper(owner, attribute)
        return known.add(layer, height, name)


def hooked(target: str, fn: Call, height: Height) -> contextlib.ExitStack:
    """Make `target` call `fn(stock, ...)`, until the result is closed."""
    return add_hook(target, lambda stock: functools.partial(fn, stock), height)


class _Wrapper(Stack):
    """Others may import or wrap it, and call it after its last hook has gone."""

    def __init__(self, owner: Any, attribute: str) -> None:
        super().__init__(getattr(owner, attribute))
        self._owner, self._attribute, self.is_in_use = owner, attribute, False

        @functools.wraps(self.original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return self.call(*args, **kwargs)

        # torch.compile keeps its choice in the code. Beneath a function in C++ lie only our hooks.
        wrapper.__code__ = wrapper.__code__.replace()  # type: ignore[attr-defined]
        (uncompiled if inspect.isbuiltin(self.original) else passed_over)(wrapper)
        # pickle finds a function by these names, and torch_xla's own patches do not match theirs.
        if not isinstance(owner, type):
            wrapper.__module__, wrapper.__qualname__ = owner.__name__, attribute
        # TorchScript would compile the original's source among our globals.
        vars(wrapper)["__prepare_scriptable__"] = lambda: self.original
        self._wrapper = wrapper

    def stand_in(self) -> Callable[[], None]:
        setattr(self._owner, self._attribute, self._wrapper)
        self.is_in_use = True
        return self._step_aside

    def _step_aside(self) -> None:
        self.is_in_use = False
        if getattr(self._owner, self._attribute) is self._wrapper:
            setattr(self._owner, self._attribute, self.original)
