"""Putting a fix in place, and taking it out again."""

import collections
import contextlib
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch

from torch_bridge._dispatch.fix import Fix
from torch_bridge._dispatch.kernels import kernel_for
from torch_bridge._runtime.dispatcher import OpOverload, key_named, remove_kernels

# Another thread may be waiting for the GIL inside a kernel as we remove it. The dispatcher would
# free that kernel under it, so removed ones are held for many more switches.
_retired: collections.deque[Any] = collections.deque(maxlen=2**15)


def install(fix: Fix, *, strict: bool) -> contextlib.ExitStack:
    """Put `fix` in place. Closing the result takes it out again."""
    with override((b.op, b.key, kernel_for(b, fix.name, strict)) for b in fix.bindings) as undo:
        for patch in fix.patches:
            if strict or not patch.strict_only:
                undo.enter_context(patch.apply())
        return undo.pop_all()


def override(kernels: Iterable[tuple[OpOverload, str, Callable[..., Any]]]) -> contextlib.ExitStack:
    """Register kernels until the result is closed. All but those for XLA take the keys first."""
    with contextlib.ExitStack() as undo, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library = torch.library.Library("aten", "IMPL")
        undo.callback(remove_kernels, library)
        for op, key, kernel in kernels:
            library.impl(op, kernel, key, with_keyset=key != "XLA", allow_override=True)
            undo.callback(_retired.append, torch.library.get_kernel(op, key_named(key)))
        return undo.pop_all()
