"""Modules in torch_xla's own form, which takes ten times the memory of their bytes."""

import collections
from typing import Any

# Most shapes that are seen once are never seen again. One that comes back is kept much longer.
_MOST_NEW, _MOST_RETURNED = 64, 4096
_new: collections.deque["Computation"] = collections.deque()
_returned: collections.deque["Computation"] = collections.deque()


class Computation:
    """`loaded` is None once enough others have been loaded since. Then call `reload`."""

    __slots__ = ("_hlo", "_name", "_xlac", "loaded")

    def __init__(self, xlac: Any, name: str, hlo: bytes) -> None:
        self._xlac, self._name, self._hlo = xlac, name, hlo
        self._load(_new, _MOST_NEW)

    def reload(self) -> Any:
        return self._load(_returned, _MOST_RETURNED)

    def _load(self, queue: collections.deque["Computation"], most: int) -> Any:
        loaded = self._xlac._xla_op_computation_from_module_proto(self._name, self._hlo)
        self.loaded = loaded
        queue.append(self)
        if len(queue) > most:
            queue.popleft().loaded = None
        return loaded
