"""`torch.xla`: what code for any device expects of `torch.cuda` and its kin."""

import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import torch
import torch.utils.checkpoint

from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._fixes import importers
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import state, targets, xla

Device = torch.device | str | int | None

_module = ModuleType("torch.xla", "The XLA device, with the functions of `torch.cuda`.")
vars(_module)["_initialized"] = True  # or `checkpoint` would not replay the device's draws


def _offered(fn: Kernel) -> Kernel:
    setattr(_module, fn.__name__, fn)
    return fn


def _named(device: Device) -> str:
    """With no index, the device is this thread's."""
    if not isinstance(device, int):
        place = torch.device("xla" if device is None else device)
        if place.type != "xla":
            raise ValueError(f"expected an XLA device, but got {place}")
        device = current_device() if place.index is None else place.index
    if not 0 <= device < device_count():
        raise ValueError(f"there is no XLA device {device}; this process has {device_count()}")
    return f"xla:{device}"


@_offered
def is_available() -> bool:
    return True


@_offered
def is_initialized() -> bool:
    return xla.is_started()


@_offered
def device_count() -> int:
    return len(state.local_devices())


@_offered
def current_device() -> int:
    return xla.device().index


@_offered
def set_device(device: Device) -> None:
    xla.torch_xla().device(torch.device(_named(device)).index)


@_offered
def device(device: Device) -> contextlib.AbstractContextManager[None]:
    return state.default_device(_named(device))


@_offered
def synchronize(device: Device = None) -> None:
    """Compute what is pending, and wait for it."""
    with state.default_device(_named(device)):
        xla.torch_xla().sync(wait=True)
    xla.torch_xla().core.xla_model.wait_device_ops()


@_offered
def empty_cache() -> None:
    """XLA keeps no freed memory that it could give back."""


@_offered
def manual_seed(seed: int) -> None:
    state.seed_devices(int(seed) % 2**64, [_named(None)])


@_offered
def manual_seed_all(seed: int) -> None:
    state.seed_devices(int(seed) % 2**64, state.local_devices())


@_offered
def get_rng_state(device: Device = None) -> torch.Tensor:
    seed = state.device_seed(_named(device))
    return torch.tensor(list(seed.to_bytes(8, "little")), dtype=torch.uint8, device="cpu")


def _is_state(x: torch.Tensor) -> bool:
    return x.dtype == torch.uint8 and x.shape == (8,)


@_offered
def set_rng_state(new_state: torch.Tensor, device: Device = None) -> None:
    if not _is_state(new_state):
        raise RuntimeError("the state of an XLA device is 8 bytes, as `get_rng_state` gives them")
    state.seed_devices(int.from_bytes(new_state.tolist(), "little"), [_named(device)])


@_offered
def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(device_count())]


@_offered
def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, new_state in enumerate(new_states):
        set_rng_state(new_state, index)


def _withdraw() -> None:
    for names, name in (vars(torch), "xla"), (sys.modules, "torch.xla"):
        if names.get(name) is _module:
            del names[name]
    torch.get_device_module.cache_clear()


def _as_torch_xla() -> contextlib.ExitStack:
    """A module that the program has put there stays."""
    if vars(torch).setdefault("xla", _module) is _module:
        sys.modules["torch.xla"] = _module
    undo = contextlib.ExitStack()
    undo.callback(_withdraw)
    return undo


def _example(x: torch.Tensor) -> bool:
    module: Any = torch.get_device_module(x.device) if is_on_xla(x) else torch
    before, first = module.get_rng_state(), torch.rand_like(x).cpu()
    module.set_rng_state(before)
    return torch.equal(first, torch.rand_like(x).cpu())


device_module = Fix(
    "device_module",
    "there is no `torch.xla`, so `torch.get_device_module` and `fork_rng` refuse the device",
    dtypes=(torch.float32,),
    needs=("sync_seed", "compiled_seed"),
    example=_example,
    while_on=_as_torch_xla,
)


@device_module.wrap(targets.REGISTER_DEVICE_MODULE)
def _register(stock: Kernel, device_type: str, module: Any) -> None:
    if torch.device(device_type).type == "xla":
        _withdraw()
    stock(device_type, module)


@device_module.wrap("torch.autograd.graph.save_on_cpu.__init__")
def _save_on_cpu(
    stock: Kernel, self: Any, pin_memory: bool = False, device_type: str = "cuda"
) -> None:
    """It takes a device that is available for one that can pin memory."""
    stock(self, pin_memory, "cuda" if device_type == "xla" else device_type)


_SET_STATES = "torch.utils.checkpoint.set_device_states"


def _replay_example(x: torch.Tensor) -> bool:
    if not is_on_xla(x):
        return True
    devices, states = torch.utils.checkpoint.get_device_states(x)
    first = torch.rand_like(x).cpu()
    with torch.random.fork_rng(devices):
        torch.utils.checkpoint.set_device_states(devices, states)
        return torch.equal(first, torch.rand_like(x).cpu())


device_states = Fix(
    "device_states",
    "`fork_rng` and `set_device_states` take the device for CUDA's, so a cached loss raises",
    dtypes=(torch.float32,),
    needs=("device_module",),
    example=_replay_example,
    while_on=functools.partial(importers.rebound, _SET_STATES),
)


@device_states.wrap(_SET_STATES)
def _set_states(
    stock: Kernel, devices: Any, states: Any, *, device_type: str | None = None
) -> None:
    states = list(states)
    if device_type is None and states and all(map(_is_state, states)):  # CUDA's has 16 bytes
        device_type = "xla"
    stock(devices, states, device_type=device_type)


@device_states.wrap("torch.random.fork_rng")
@contextlib.contextmanager
def _fork_rng(stock: Kernel, devices: Any = None, *args: Any, **kwargs: Any) -> Iterator[None]:
    names_type = len(args) > 3 or "device_type" in kwargs
    if (
        not names_type
        and isinstance(devices, list | tuple)
        and devices
        and all(map(_is_ours, devices))
    ):
        kwargs["device_type"] = "xla"
    with stock(devices, *args, **kwargs):
        yield


def _is_ours(device: Device) -> bool:
    """A bare index means CUDA's device, if there is one."""
    if isinstance(device, int):
        return state.devices_are_chosen() and not torch.cuda.is_available()
    return str(device).partition(":")[0] == "xla"
