"""The private API for state beside a tensor's values: identity, seeds, modes and recomputation."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint

from torch_bridge._runtime import xla
from torch_bridge._runtime.dispatcher import OpOverload, ops_with_kernel

CpuGenerator = torch._C.Generator
Tensors = dict[str, Any]


def own_tensors(module: torch.nn.Module) -> tuple[Tensors, Tensors]:
    """The module's own tables of parameters and buffers, where an entry may be None.

    Those of TorchScript have only `items`, `in` and subscripts.
    """
    return module._parameters, module._buffers


def own_members(module: torch.nn.Module) -> dict[str, Any]:
    return module._parameters | module._modules


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    return torch._C._dispatch_keys(tensor).has(torch.DispatchKey.Python)


def write_count(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def take_contents(tensor: torch.Tensor, source: torch.Tensor) -> None:
    """Give `tensor` the data and gradient of `source`. Its class, attributes and hooks stay.

    `torch.utils.swap_tensors` would refuse a tensor that has a weak reference, or is in a graph.
    """
    torch._C._swap_tensor_impl(tensor, source)
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(tensor, name)) is not None:
            setattr(tensor, name, hooks)  # which attaches them to the new contents


@functools.cache
def view_ops() -> list[OpOverload]:
    """The views of dense tensors that functionalization has a kernel for."""
    return [op for op in ops_with_kernel("Functionalize") if op.is_view and "nested" not in str(op)]


def is_making_view() -> bool:
    """Whether the op that is running serves a view of, or a write to, an ordinary tensor."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(torch.DispatchKey.ADInplaceOrView)


def call_outside_inference_mode(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `fn` so that it makes ordinary tensors, with autograd as far off as it is now."""
    keys = (
        torch._C._dispatch_tls_local_include_set(),
        torch._C._dispatch_tls_local_exclude_set(),
    )
    with torch._C._InferenceMode(False), torch._C._ForceDispatchKeyGuard(*keys):
        torch._C._set_grad_enabled(False)  # the first guard puts it back
        return fn(*args, **kwargs)


def _note_fork() -> None:
    global _is_in_bad_fork
    _is_in_bad_fork = hasattr(sys.modules.get("torch_xla"), "_XLAC") and xla.is_started()


_is_in_bad_fork = False
os.register_at_fork(after_in_child=_note_fork)


def is_in_bad_fork() -> bool:
    """Whether this process has a copy of a runtime, with none of its threads to release a lock."""
    return _is_in_bad_fork


def devices_are_chosen() -> bool:
    """Whether we can name a device without starting the runtime, or ruling out `use_spmd()`."""
    is_usable = xla.is_started() and not _is_in_bad_fork
    return is_usable and xla.torch_xla()._XLAC._xla_get_spmd_config_is_locked()


def local_devices() -> list[str]:
    return [f"xla:{i}" for i, _ in enumerate(xla.torch_xla()._XLAC._xla_get_devices())]


def device_seed(device: str) -> int:
    """What the next draw follows from."""
    return xla.torch_xla()._XLAC._xla_get_rng_seed(device)


def restart_draws(device: str) -> int:
    """Make the seed that the next draw follows from the device's own, and give it."""
    seed_devices(seed := device_seed(device), [device])
    return seed


@contextlib.contextmanager
def default_device(device: str) -> Iterator[None]:
    """Make `device` this thread's for the span of a block."""
    choose = xla.torch_xla()._XLAC._xla_set_default_device
    before = choose(device)
    try:
        yield
    finally:
        choose(before)


def seed_devices(seed: int, devices: list[str]) -> None:
    """The device "" is this thread's."""
    for device in devices:
        xla.torch_xla()._XLAC._xla_set_rng_seed(seed, device)


def replica_task(fn: Callable[..., Any]) -> Callable[[], None]:
    """What `torch_xla.launch` sends to a process so that it calls `fn`."""
    return xla.torch_xla()._internal.pjrt._SpawnFn(fn)


def has_unbounded_size(tensors: list[torch.Tensor]) -> tuple[bool, int]:
    """Whether one of the XLA `tensors` has a dynamic dimension, and how many nodes that took.

    Such a dimension spreads from a marked tensor only as the graph is lowered.
    """
    try:
        text = xla.torch_xla()._XLAC._get_xla_tensors_hlo(tensors)
    except (RuntimeError, ValueError):  # an op on the way cannot take the dimension
        return True, 0
    header = text.partition("\n")[0]
    return "?" in header.partition("->")[2], text.count("\n")


def optimization_barrier(tensors: list[torch.Tensor]) -> None:
    """From now on, XLA can use none of `tensors` until it has computed them all."""
    xla.torch_xla()._XLAC._xla_optimization_barrier_(tensors)


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@contextlib.contextmanager
def around_checkpoint(fn: Callable[..., Any]) -> Iterator[None]:
    """Make `checkpoint` call `fn(original, ...)`, under whatever name it was imported.

    It looks up its own body at each call, in an attribute where it caches it for torch.compile.
    """
    body, cache = torch.utils.checkpoint.checkpoint, "__dynamo_disable"
    while hasattr(body, "__wrapped__"):
        body = body.__wrapped__

    def checkpoint(*args: Any, **kwargs: Any) -> Any:
        return fn(body, *args, **kwargs)

    before = getattr(body, cache, None)
    setattr(body, cache, torch._disable_dynamo(checkpoint))
    try:
        yield
    finally:
        setattr(body, cache, before)
