"""Fixes of other libraries, which wait for the program to import them."""

import collections
import contextlib
import functools
import importlib.metadata
import sys
import warnings
from collections.abc import Callable
from typing import NamedTuple

import wrapt
from packaging.specifiers import SpecifierSet

from torch_bridge._dispatch import stacks

# By module, what is to be done once it has been imported.
_waiting: dict[str, list[Callable[[], object]]] = collections.defaultdict(list)


class Library(NamedTuple):
    """A module of another library, and the versions of it that a fix knows, such as ">=5,<6"."""

    module: str
    versions: str

    @property
    def name(self) -> str:
        return self.module.partition(".")[0]

    def is_known(self) -> bool:
        """Whether one of the versions is installed. Asking does not import it."""
        version = _installed_version(self.name)
        return version is not None and SpecifierSet(self.versions).contains(version, True)

    def once_imported(self, start: Callable[[], contextlib.ExitStack]) -> contextlib.ExitStack:
        """Call `start` now or on import. Closing the result undoes it, or stops the wait."""
        undo = contextlib.ExitStack()

        def begin() -> None:
            try:
                if self.is_known():
                    undo.enter_context(start())
            except AttributeError as error:  # a later release may move what the fix hooks
                warnings.warn(
                    f"torch_bridge leaves out a fix of {self.name}: {error}", stacklevel=1
                )

        with stacks.lock:
            if self.module in sys.modules:
                begin()
            else:
                _watch(self.module)
                _waiting[self.module].append(begin)
                undo.callback(_waiting[self.module].remove, begin)
        return undo


@functools.cache
def _installed_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


@functools.cache  # wrapt cannot take a hook back
def _watch(module: str) -> None:
    def imported(_: object) -> None:
        with stacks.lock:
            for begin in _waiting[module]:
                begin()

    wrapt.register_post_import_hook(imported, module)
