"""Turning the fixes on and off."""

import collections
import contextlib
import difflib
import threading
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

from torch_bridge import _runtime
from torch_bridge._registry import Fix, all_fixes

Names = str | Iterable[str] | None

_NEVER_TRACED = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)
_lock = threading.RLock()
_installed: dict[str, contextlib.ExitStack] = {}
# The fixes wanted outside any `enabled()` block, then those of each open block.
_wanted: dict[object, frozenset[str]] = {None: frozenset()}
# Another thread may be waiting for the GIL inside a kernel as we remove it. The dispatcher would
# free that kernel under it, so removed ones are held for many more switches.
_retired: collections.deque[Any] = collections.deque(maxlen=2**15)


def enable(only: Names = None, skip: Names = None) -> None:
    """Replace the ops that torch_xla gets wrong, or runs on the host, for XLA tensors.

    The switch is process-wide, and the latest call decides which fixes are on. It does not start
    the XLA runtime. Names are those of the op table, which `python -m torch_bridge ops` prints.

    Args:
        only: The fixes to turn on; all by default.
        skip: Fixes to leave off.
    """
    _want(select_fixes(only, skip))


def disable() -> None:
    """Give every op back to torch_xla."""
    _want(frozenset())


@contextlib.contextmanager
def enabled(only: Names = None, skip: Names = None) -> Iterator[None]:
    """`enable(only, skip)` for the span of a `with` block, which then restores what was on."""
    block, names = object(), select_fixes(only, skip)
    try:
        with _lock:
            _wanted[block] = names
            _apply()
        yield
    finally:
        with _lock:
            del _wanted[block]
            _apply()


def active_fixes() -> frozenset[str]:
    return frozenset(_installed)


def _want(names: frozenset[str]) -> None:
    with _lock:
        _wanted[next(reversed(_wanted))] = names
        _apply()


def select_fixes(only: Names, skip: Names) -> frozenset[str]:
    _runtime.torch_xla()
    chosen = frozenset(all_fixes()) if only is None else _known(only)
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


def _apply() -> None:
    names = next(reversed(_wanted.values()))
    for name in _installed.keys() - names:
        _installed.pop(name).close()
    if missing := names - _installed.keys():
        _runtime.keep_nan_in_max_and_min()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name in missing:
                _installed[name] = _install(all_fixes()[name])


def _install(fix: Fix) -> contextlib.ExitStack:
    """Put `fix` in place. Closing the result takes it out again."""
    with contextlib.ExitStack() as undo:
        library = torch.library.Library("aten", "IMPL")
        undo.callback(library._destroy)
        for op, key, kernel, with_keyset in fix.bindings:
            # Or torch.compile would trace the kernel whenever its function runs an op eagerly.
            set_code_exec_strategy(kernel().__code__, _NEVER_TRACED)
            library.impl(op, kernel(), key, with_keyset=with_keyset, allow_override=True)
            undo.callback(_retired.append, torch.library.get_kernel(op, key))
        for patch in fix.patches:
            undo.callback(patch())
        return undo.pop_all()
