"""Turning the fixes on and off."""

import contextlib
import difflib
import functools
import importlib
import os
import pkgutil
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch_bridge import _fixes
from torch_bridge._dispatch import stacks
from torch_bridge._dispatch.fix import FIXES, Fix
from torch_bridge._dispatch.rules import install
from torch_bridge._fixes.training import launch
from torch_bridge._graph.scalars import forget_scalars
from torch_bridge._runtime import xla

Names = str | Iterable[str] | None


class _Choice(NamedTuple):
    names: frozenset[str] = frozenset()
    strict: bool = False


_lock = stacks.lock
# A forked child has none of the other threads, so it must not inherit the lock from one of them.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)
# By the name of the fix, and whether it is strict.
_installed: dict[tuple[str, bool], contextlib.ExitStack] = {}
# What is wanted outside any `enabled()` block, then in each open block.
_wanted: dict[object, _Choice] = {None: _Choice()}


def enable(only: Names = None, skip: Names = None, *, strict: bool = False) -> None:
    """Replace what torch_xla gets wrong, or runs on the host, for XLA tensors.

    The switch is process-wide, and the latest call decides which fixes are on. It does not start
    the XLA runtime. Names are those of the op table, which `python -m torch_bridge ops` prints.

    Args:
        only: The fixes to turn on; all by default. Those that they need come on with them.
        skip: Fixes to leave off.
        strict: Also refuse the dtypes and devices that the CPU refuses.

    Raises:
        ValueError: No fix has one of the names. Nothing is changed.
        RuntimeError: JAX has taken the TPU before torch_xla. Nothing is changed.
    """
    _want(_Choice(select_fixes(only, skip), bool(strict)))


def disable() -> None:
    """Undo every fix, so that torch_xla behaves as it does alone."""
    _want(_Choice())


@contextlib.contextmanager
def enabled(only: Names = None, skip: Names = None, *, strict: bool = False) -> Iterator[None]:
    """`enable` for the span of a `with` block, which then restores what was on."""
    block, choice = object(), _Choice(select_fixes(only, skip), bool(strict))
    try:
        with _lock:
            _wanted[block] = choice
            _apply()
        yield
    finally:
        with _lock:
            del _wanted[block]
            _apply()


@functools.cache
def all_fixes() -> dict[str, Fix]:
    """Every fix by name, family after family."""
    for module in pkgutil.walk_packages(_fixes.__path__, f"{_fixes.__name__}."):
        importlib.import_module(module.name)
    return FIXES


def active_fixes() -> frozenset[str]:
    return frozenset(name for name, _ in _installed)


def select_fixes(only: Names, skip: Names) -> frozenset[str]:
    xla.require_free_chip()
    chosen = frozenset(all_fixes()) if only is None else _known(only)
    if chosen:
        chosen |= {name for name, fix in all_fixes().items() if fix.guard}
    while needed := {name for fix in chosen for name in all_fixes()[fix].needs} - chosen:
        chosen |= needed
    return chosen if skip is None else chosen - _known(skip)


def _known(names: str | Iterable[str]) -> frozenset[str]:
    chosen = frozenset([names] if isinstance(names, str) else names)
    for name in sorted(chosen - all_fixes().keys(), key=str):
        close = difflib.get_close_matches(str(name), all_fixes())
        hint = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
        raise ValueError(
            f"there is no fix named {name!r}.{hint} `python -m torch_bridge ops` lists them all."
        )
    return chosen


def _want(choice: _Choice) -> None:
    with _lock:
        _wanted[next(reversed(_wanted))] = choice
        _apply()


def _apply() -> None:
    names, strict = next(reversed(_wanted.values()))
    for name, was_strict in reversed(list(_installed)):
        if name not in names or was_strict != strict:
            _installed.pop((name, was_strict)).close()
    if not names:
        forget_scalars()
        return
    xla.keep_nan_in_max_and_min()
    launch.repeat_choice = functools.partial(_want, _Choice(names, strict))
    for name, fix in all_fixes().items():
        if name in names and (name, strict) not in _installed:
            _installed[name, strict] = install(fix, strict=strict)
