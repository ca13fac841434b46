"""Moving a module to the device and back.

torch moves a parameter in place only between backends that share a kind of tensor. For XLA it makes
a new one for each use, so we give the new contents to the old object and put that back.
"""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import state, targets


def _example(x: torch.Tensor) -> int:
    """How many parameters two layers with one weight have."""
    weight = torch.nn.Parameter(torch.ones(2))
    layers = torch.nn.ModuleList(torch.nn.ParameterList([weight]) for _ in range(2))
    return len(list(layers.to(x.device).parameters()))


module_to = Fix(
    "module_to",
    "`Module.to` unties shared weights, drops their hooks, and leaves an earlier optimizer behind",
    dtypes=(torch.float32,),
    example=_example,
)

# For each buffer that was moved and is still held elsewhere: its write count then, and its copy.
_copies = WeakIdKeyDictionary()
# The conversions that keep a tensor's values, unlike that of `to_empty`.
_MOVES = ("Module.to.", "Module.cpu.")


@module_to.wrap(targets.MODULE_APPLY)
def _apply(
    stock: Kernel, module: torch.nn.Module, fn: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    parameters, buffers = state.own_tensors(module)
    old_parameters, old_buffers = dict(parameters.items()), dict(buffers.items())
    result = stock(module, fn, *args, **kwargs)
    for name, old in old_parameters.items():
        if name in parameters and _was_replaced(old, parameters[name]):
            parameters[name] = _same_parameter(old, parameters[name])
    for name, old in old_buffers.items():
        if (
            name in buffers
            and _was_replaced(old, buffers[name])
            and _is_move(fn, old, buffers[name])
        ):
            buffers[name] = _shared_copy(old, buffers[name])
    return result


def _was_replaced(old: torch.Tensor | None, new: torch.Tensor | None) -> bool:
    """Whether `new` took the place of `old` on the way to or from XLA, and both hold plain data."""
    if old is None or new is None or old is new or not (is_on_xla(old) or is_on_xla(new)):
        return False
    return not any(tensor.is_meta or state.has_own_dispatch(tensor) for tensor in (old, new))


def _same_parameter(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    if not torch.__future__.get_overwrite_module_params_on_conversion():
        # torch refuses while its C++ holds a weak reference, as autocast's cache does.
        with contextlib.suppress(RuntimeError):
            state.take_contents(old, new)
            return old
    return _shared_copy(old, new)


def _is_move(fn: Callable[..., Any], old: torch.Tensor, new: torch.Tensor) -> bool:
    """A change of dtype unties buffers on the CPU too."""
    return old.dtype == new.dtype and getattr(fn, "__qualname__", "").startswith(_MOVES)


def _shared_copy(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """The copy that another module got of `old`, if it can stand for `new`."""
    if torch.nn.parameter.is_lazy(old):
        return new
    writes = state.write_count(old)
    writes_then, reference = _copies.get(old, (None, None))
    earlier = reference() if writes_then == writes else None
    if earlier is not None and (earlier.device, earlier.dtype) == (new.device, new.dtype):
        return earlier
    _copies[old] = writes, weakref.ref(new)
    return new
