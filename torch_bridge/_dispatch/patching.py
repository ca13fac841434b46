"""Replacing a function of torch or torch_xla, in a way that can be undone."""

import contextlib
import functools
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def replaced(target: str, fn: Callable[..., Any]) -> Iterator[None]:
    """Make the dotted name `target` call `fn(original, ...)` for the span of a block."""
    path, _, name = target.rpartition(".")
    owner = pkgutil.resolve_name(path)
    original, active = getattr(owner, name), True

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        # Others may have imported or wrapped this by now, and keep calling it after the block.
        return fn(original, *args, **kwargs) if active else original(*args, **kwargs)

    setattr(owner, name, replacement)
    try:
        yield
    finally:
        active = False
        if getattr(owner, name) is replacement:
            setattr(owner, name, original)
