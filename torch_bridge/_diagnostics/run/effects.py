"""Which fixes changed a call of an op. Many see each call, and hand most on as they came."""

import contextlib
import functools
import threading
from typing import Any

import torch

from torch_bridge._dispatch.rules import layer_watchers
from torch_bridge._dispatch.stacks import Call, Layer


class _Thread(threading.local):
    # The values and the result of each call that the fix has made of what lies beneath it.
    handed_on: list[tuple[tuple[Any, ...], Any]] | None = None


class Effects(contextlib.ExitStack):
    """Watches the fixes that come on before it is closed."""

    def __init__(self) -> None:
        super().__init__()
        self.fixes: set[str] = set()
        layer_watchers.append(self._watch)
        self.callback(layer_watchers.remove, self._watch)

    def _watch(self, fix: str, layer: Layer) -> Layer:
        # A rule keeps its plans for as long as the same function lies beneath it.
        return functools.lru_cache(maxsize=8)(functools.partial(self._watched, fix, layer))

    def _watched(self, fix: str, layer: Layer, beneath: Call) -> Call:
        thread = _Thread()

        def below(*values: Any) -> Any:
            result = beneath(*values)
            if thread.handed_on is not None:
                thread.handed_on.append((values, result))
            return result

        rule = layer(below)

        def above(*values: Any) -> Any:
            outer, thread.handed_on = thread.handed_on, []
            try:  # always from this line, as a fix may tell calls apart by their stacks
                result = rule(*values)
            finally:
                calls, thread.handed_on = thread.handed_on or [], outer
            as_given = (got is result and all(map(_is_same, values, sent)) for sent, got in calls)
            if fix not in self.fixes and not any(as_given):
                self.fixes.add(fix)
            return result

        return above


def _is_same(given: Any, sent: Any) -> bool:
    if given is sent or isinstance(given, torch.DispatchKeySet):
        return True
    if isinstance(given, list | tuple) and isinstance(sent, list | tuple):
        return len(given) == len(sent) and all(map(_is_same, given, sent))
    if isinstance(sent, torch.Tensor):  # the dispatcher takes a number back only as a tensor
        return isinstance(given, int | float | complex) and sent.is_cpu
    return not isinstance(given, torch.Tensor) and given == sent
