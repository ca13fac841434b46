"""The one kernel that we register for an op at a dispatch key.

Its rules take a value for every parameter, by position. Above the key "XLA", the keys come first.
"""

import collections
import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch

from torch_bridge._dispatch import schema, stacks
from torch_bridge._dispatch.blame import passing_on
from torch_bridge._dispatch.stacks import Call, Height, Layer, Stack
from torch_bridge._runtime.dispatcher import (
    OpOverload,
    key_named,
    never_compile,
    parameters_of,
    remove_kernels,
)

_XLA = torch.DispatchKeySet(torch.DispatchKey.XLA)
# Another thread may be waiting for the GIL inside a kernel as we remove it. The dispatcher would
# free that kernel under it, so removed ones are held for many more switches.
_retired: collections.deque[Any] = collections.deque(maxlen=2**15)


def add_rule(
    op: OpOverload, key: str, layer: Layer, height: Height, name: str = ""
) -> contextlib.ExitStack:
    """Put `layer` in the kernel of `op` at `key`, until the result is closed."""
    with stacks.lock:
        return _kernel(op, key).add(layer, height, name)


def ruled(ops: Iterable[OpOverload], key: str, fn: Call, height: Height) -> contextlib.ExitStack:
    """Make each of `ops` call `fn(op, stock, ...)` at `key`, until the result is closed."""
    with contextlib.ExitStack() as undo:
        for op in ops:
            layer = functools.partial(functools.partial, fn, op)
            undo.enter_context(add_rule(op, key, layer, height))
        return undo.pop_all()


@functools.cache
def stock_kernel(op: OpOverload, key: str) -> Call:
    """The kernel that `op` has for `key` without us. It takes the dispatch keys first."""
    named = key_named(key)
    if key == "AutocastXLA":  # an op that torch_xla does not cast falls through it

        def call(keys: torch.DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
            return op.redispatch(keys.remove(named), *args, **kwargs)
    elif key == "Meta":  # the dispatcher would take back no number in place of a tensor

        def call(keys: torch.DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
            return op.py_kernels[named](*args, **kwargs)
    else:
        call = torch.library.get_kernel(op, named).call_boxed
    return schema.by_position(op, call, leading=1)


def torch_autograd(op: OpOverload, keys: torch.DispatchKeySet, *values: Any) -> Any:
    """A rule that sets aside a kernel of torch_xla's that goes around a fix, or a derivative."""
    return passing_on(stock_kernel(op, "AutogradCPU"))(keys, *values)


class _Kernel(Stack):
    def __init__(self, op: OpOverload, key: str) -> None:
        stock, complete = stock_kernel(op, key), schema.with_defaults(op)
        super().__init__(functools.partial(stock, _XLA) if key == "XLA" else stock)
        count = len(parameters_of(op))

        def on_device(*args: Any, **kwargs: Any) -> Any:
            return self.call(*(args if len(args) == count else complete(args, kwargs)))

        def above(keys: torch.DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
            return self.call(keys, *(args if len(args) == count else complete(args, kwargs)))

        self._op, self._key, self._entry = op, key, on_device if key == "XLA" else above
        # Or torch.compile would trace the kernel whenever its function runs an op eagerly.
        never_compile(self._entry)

    def stand_in(self) -> Callable[[], None]:
        op, key = self._op, self._key
        library = torch.library.Library(op.namespace, "IMPL")
        _use_up_override_warning()
        library.impl(op, self._entry, key, with_keyset=key != "XLA", allow_override=True)
        _retired.append(torch.library.get_kernel(op, key_named(key)))
        return functools.partial(remove_kernels, library)


_kernel = functools.cache(_Kernel)


@functools.cache
def _use_up_override_warning() -> None:
    """torch gives it once. To filter it each time would reset Python's record of all warnings."""
    library = torch.library.Library("xla_ops", "FRAGMENT")
    library.define("nothing() -> ()")
    with warnings.catch_warnings(action="ignore"):
        for _ in range(2):
            library.impl("nothing", lambda: None, "XLA", allow_override=True)
    remove_kernels(library)
