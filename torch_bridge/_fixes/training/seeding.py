"""`torch.manual_seed` and `torch.random.fork_rng` for the device."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

from torch_bridge._dispatch import stacks
from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._dispatch.kernels import ruled
from torch_bridge._dispatch.stacks import Height
from torch_bridge._fixes.arguments import aten
from torch_bridge._runtime import state, targets, xla
from torch_bridge._runtime.dispatcher import OpOverload

_FIRST_SEED = 101  # what torch_xla starts from
# Every op that uses the device's seed.
_DRAWS = (
    aten.bernoulli.default,
    aten.bernoulli.p,
    aten.bernoulli_.Tensor,
    aten.exponential_.default,
    aten.multinomial.default,
    aten.native_dropout.default,
    aten.normal.Tensor_Tensor,
    aten.normal.Tensor_float,
    aten.normal.float_Tensor,
    aten.normal_.default,
    aten.random_.default,
    aten.random_.to,
    getattr(aten.random_, "from"),
    aten.randperm.default,
    aten.rrelu_with_noise.default,
    aten.uniform_.default,
)


def _seeding_repeats(x: torch.Tensor) -> bool:
    draws = []
    with torch.random.fork_rng(devices=[]), xla.fork_rng():
        for _ in range(2):
            torch.manual_seed(5)
            draws.append(torch.rand_like(x).cpu())
    return torch.equal(*draws)


manual_seed = Fix(
    "manual_seed",
    "`torch.manual_seed` and `torch.random.fork_rng` do not reach the device",
    dtypes=(torch.float32,),
    example=_seeding_repeats,
    while_on=lambda: _waiting.lasting(),
)


class _WaitingSeed:
    """A seed that was given before there was a device. The first use of a device's seed sets it."""

    def __init__(self) -> None:
        self.seed: int | None = None
        self._kernels: contextlib.ExitStack | None = None
        self._is_delivering = False

    def lasting(self) -> contextlib.AbstractContextManager[Any]:
        if not state.devices_are_chosen():
            self.hold(
                None
            )  # so that seeding a program that never uses the device registers nothing
        return contextlib.closing(self)

    def hold(self, seed: int | None) -> None:
        with stacks.lock:
            if self._kernels is None:
                self._kernels = ruled(_DRAWS, "XLA", _first_draw, Height.ABOVE_FIXES)
            self.seed = seed

    def close(self) -> None:
        with stacks.lock:
            if self._kernels is not None:
                self._kernels.close()
            self.seed = self._kernels = None

    def deliver(self) -> None:
        if self._kernels is None:
            return
        with stacks.lock:
            if self._is_delivering:  # setting a seed is itself a use
                return
            self._is_delivering = True
            try:
                if self.seed is not None:
                    state.seed_devices(self.seed, state.local_devices())
                self.close()  # last, so that another replica's first draw waits for its seed
            finally:
                self._is_delivering = False


_waiting: _WaitingSeed = _WaitingSeed()


def _first_draw(_op: OpOverload, stock: Kernel, *values: Any) -> Any:
    _waiting.deliver()
    return stock(*values)


def _own_devices() -> list[str]:
    """`torch_xla.launch` runs each replica of a process in a thread, which has one device."""
    return state.local_devices() if threading.current_thread() is threading.main_thread() else [""]


def _seed_now_or_later(seed: int | None) -> None:
    if state.devices_are_chosen():
        state.seed_devices(_FIRST_SEED if seed is None else seed, _own_devices())
    else:
        _waiting.hold(seed)


@manual_seed.wrap(targets.SEED_CUSTOM_DEVICE)
def _seed_custom_device(stock: Kernel, seed: int) -> None:
    """Both `torch.manual_seed` and `torch.seed` call this, under whatever name they have."""
    stock(seed)
    if not state.is_in_bad_fork():
        _seed_now_or_later(int(seed) % 2**64)


@manual_seed.wrap(
    targets.GET_SEED,
    targets.SET_SEED,
    targets.STEP_MARKER,
)
def _use_seed(stock: Kernel, *args: Any, **kwargs: Any) -> Any:
    _waiting.deliver()
    return stock(*args, **kwargs)


@manual_seed.wrap("torch.random.fork_rng")
@contextlib.contextmanager
def _fork_rng(
    stock: Kernel, devices: Any = None, enabled: bool = True, *args: Any, **kwargs: Any
) -> Iterator[None]:
    """Or a `manual_seed` in the block would decide the device's draws after it."""
    with stock(devices, enabled, *args, **kwargs), contextlib.ExitStack() as undo:
        if enabled and not state.is_in_bad_fork():
            if state.devices_are_chosen():
                undo.enter_context(xla.fork_rng(dict.fromkeys(_own_devices())))
            else:
                undo.callback(_seed_now_or_later, _waiting.seed)
        yield
