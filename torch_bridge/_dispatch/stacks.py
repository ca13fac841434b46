"""How changes to one op, or to one name, combine: as layers over the original, in a fixed order."""

import abc
import contextlib
import enum
import threading
from collections.abc import Callable
from typing import Any

Call = Callable[..., Any]
# Takes what lies beneath it, and gives what to call in its place.
Layer = Callable[[Call], Call]

lock = threading.RLock()


class Height(enum.IntEnum):
    """A higher layer sees a call first. Layers of one height are in the order of their names."""

    BENEATH_FIXES = enum.auto()
    COMPUTES = enum.auto()
    WRAPS = enum.auto()
    ABOVE_FIXES = enum.auto()


class Stack(abc.ABC):
    """One function stands in for the original while there is a layer, and forwards to `call`."""

    def __init__(self, original: Call) -> None:
        self.original = self.call = original
        self._layers: dict[object, tuple[Height, str, Layer]] = {}

    @abc.abstractmethod
    def stand_in(self) -> Callable[[], object]:
        """Take the original's place, and give a function that puts it back."""

    def add(self, layer: Layer, height: Height, name: str = "") -> contextlib.ExitStack:
        """Add `layer` until the result is closed."""
        token = object()
        with lock, contextlib.ExitStack() as undo:
            if not self._layers:
                self._restore = self.stand_in()
            self._layers[token] = height, name, layer
            undo.callback(self._remove, token)
            self._rebuild()
            return undo.pop_all()

    def _remove(self, token: object) -> None:
        with lock:
            del self._layers[token]
            self._rebuild()
            if not self._layers:
                self._restore()

    def _rebuild(self) -> None:
        call = self.original
        for *_, layer in sorted(self._layers.values(), key=lambda entry: entry[:2]):
            call = layer(call)
        self.call = call  # in one step, for the sake of other threads
