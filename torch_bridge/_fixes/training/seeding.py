"""`torch.manual_seed` and `torch.Generator` for the device."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._dispatch.kernels import ruled
from torch_bridge._dispatch.schema import positional
from torch_bridge._dispatch.stacks import Height
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import state, xla
from torch_bridge._runtime.dispatcher import OpOverload, never_compile
from torch_bridge._runtime.state import CpuGenerator

aten = torch.ops.aten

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
    while_on=lambda: contextlib.closing(_waiting),
)


class _WaitingSeed:
    """A seed that was given before there was a device. The first use of a device's seed sets it."""

    def __init__(self) -> None:
        self.seed: int | None = None
        self._lock = threading.RLock()
        self._kernels = contextlib.ExitStack()

    def hold(self, seed: int) -> None:
        with self._lock:
            if self.seed is None:
                self._kernels = ruled(_DRAWS, "XLA", _first_draw, Height.ABOVE_FIXES)
            self.seed = seed

    def close(self) -> None:
        with self._lock:
            self.seed = None
            self._kernels.close()

    def deliver(self) -> None:
        with self._lock:
            if (seed := self.seed) is not None:
                self.close()
                _seed_devices(seed)


_waiting: _WaitingSeed = _WaitingSeed()


def _first_draw(_op: OpOverload, stock: Kernel, *values: Any) -> Any:
    _waiting.deliver()
    return stock(*values)


def _seed_devices(seed: int) -> None:
    for device in state.local_devices():
        state.seed_device(seed, device)


def _seed_now_or_later(seed: int) -> None:
    if state.devices_are_chosen():
        _seed_devices(seed)
    else:
        _waiting.hold(seed)


@manual_seed.wrap("torch.random._seed_custom_device")
def _seed_custom_device(stock: Kernel, seed: int) -> None:
    """Both `torch.manual_seed` and `torch.seed` call this, under whatever name they have."""
    stock(seed)
    _seed_now_or_later(int(seed) % 2**64)


@manual_seed.wrap(
    "torch_xla._XLAC._xla_get_rng_seed",
    "torch_xla._XLAC._xla_set_rng_seed",
    "torch_xla._XLAC._xla_step_marker",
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
    with (
        stock(devices, enabled, *args, **kwargs),
        _fork_devices() if enabled else contextlib.nullcontext(),
    ):
        yield


@contextlib.contextmanager
def _fork_devices() -> Iterator[None]:
    chosen = state.local_devices() if state.devices_are_chosen() else []
    seeds = {device: state.device_seed(device) for device in chosen}
    waiting = _waiting.seed
    try:
        yield
    finally:
        for device, seed in seeds.items():
            if state.device_seed(device) != seed:
                state.seed_device(seed, device)
        if not seeds:
            _waiting.close()
            if waiting is not None or state.devices_are_chosen():
                _seed_now_or_later(_FIRST_SEED if waiting is None else waiting)


class DeviceGenerator(CpuGenerator):
    """A CPU generator that names an XLA device. torch_xla makes its draws on the host."""

    _device: torch.device

    def __new__(cls, device: torch.device) -> "DeviceGenerator":
        self = super().__new__(cls)
        self._device = device
        return self

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._device

    def clone_state(self) -> "DeviceGenerator":
        clone = DeviceGenerator(self._device)
        clone.set_state(self.get_state())
        return clone

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceGenerator, (self._device,), super().__reduce__()[2]


class _StandsForGenerator(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return issubclass(type(instance), cls)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return type.__subclasscheck__(CpuGenerator if cls is Generator else cls, subclass)


class Generator(CpuGenerator, metaclass=_StandsForGenerator):
    """`torch.Generator`, whose own constructor cannot be changed. It makes torch's own class."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not Generator:
            return super().__new__(cls, *args, **kwargs)
        device = args[0] if args else kwargs.get("device")
        if str(device).partition(":")[0] == "xla":
            return DeviceGenerator(torch.device(str(device)))
        return CpuGenerator(*args, **kwargs)


never_compile(Generator.__new__)


@contextlib.contextmanager
def _with_our_generator() -> Iterator[None]:
    names = vars(torch)
    before, names["Generator"] = names["Generator"], Generator
    try:
        yield
    finally:
        names["Generator"] = before


generator = Fix(
    "generator",
    "`torch.Generator(device)` fails",
    dtypes=(torch.float32,),
    example=lambda x: torch.rand(3, generator=torch.Generator(x.device).manual_seed(3)),
    while_on=_with_our_generator,
)


@generator.wrap(
    aten.cauchy_.default,
    aten.exponential_.default,
    aten.geometric_.default,
    aten.log_normal_.default,
    key="Functionalize",
)
def _draw_in_place(op: OpOverload, stock: Kernel, self: torch.Tensor, *options: Any) -> Any:
    """Functionalization first tries the op on meta tensors, where these refuse a generator."""
    if options[-1] is None or not is_on_xla(self):
        return stock(self, *options)
    on_host = torch.empty(self.shape, dtype=self.dtype, device="cpu")
    return self.copy_(positional(op)(on_host, *options))


@generator.wrap("torch.jit.annotations.try_ann_to_type")
def _script_type(stock: Kernel, ann: Any, *args: Any, **kwargs: Any) -> Any:
    """TorchScript knows the class by identity, here and as a constructor."""
    return stock(Generator if ann is CpuGenerator else ann, *args, **kwargs)


@generator.wrap("torch.jit._builtins._find_builtin")
def _script_builtin(stock: Kernel, fn: Callable[..., Any]) -> str | None:
    return "aten::Generator" if fn is Generator or fn is CpuGenerator else stock(fn)
