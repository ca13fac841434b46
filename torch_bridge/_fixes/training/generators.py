"""`torch.Generator` for the device."""

import abc
import contextlib
import copyreg
import pkgutil
from collections.abc import Callable
from typing import Any

import torch

from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._dispatch.schema import positional
from torch_bridge._fixes.arguments import aten
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import targets
from torch_bridge._runtime.dispatcher import OpOverload, never_compile
from torch_bridge._runtime.state import CpuGenerator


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


class _StandsForGenerator(abc.ABCMeta):
    """Makes our class pass for torch's. A user's subclass may also have an abstract base."""

    def __instancecheck__(cls, instance: Any) -> bool:
        return issubclass(type(instance), cls)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return type.__subclasscheck__(_meant_by(cls), subclass)

    def __eq__(cls, other: object) -> bool:
        return _meant_by(cls) is _meant_by(other)

    def __hash__(cls) -> int:
        return type.__hash__(_meant_by(cls))


def _meant_by(cls: Any) -> Any:
    is_ours = isinstance(cls, _StandsForGenerator) and cls.__module__ == CpuGenerator.__module__
    return CpuGenerator if is_ours else cls


def _pickle_class(cls: type) -> Any:
    """A process without the fix loads torch's own class."""
    return (pkgutil.resolve_name, ("torch:Generator",)) if cls is Generator else cls.__qualname__


copyreg.pickle(_StandsForGenerator, _pickle_class)


class Generator(CpuGenerator, metaclass=_StandsForGenerator):
    """`torch.Generator`, whose own constructor cannot be changed. It makes torch's own class."""

    __module__ = CpuGenerator.__module__  # `safe_globals` knows a class by its full name

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not Generator:
            return super().__new__(cls, *args, **kwargs)
        device = args[0] if args else kwargs.get("device")
        if str(device).partition(":")[0] == "xla":
            return DeviceGenerator(torch.device(str(device)))
        return CpuGenerator(*args, **kwargs)


never_compile(Generator.__new__)


def _with_our_generator() -> contextlib.ExitStack:
    undo = contextlib.ExitStack()
    undo.callback(setattr, torch, "Generator", torch.Generator)
    vars(torch)["Generator"] = Generator
    # A generator pickles as a call of whatever has the name, and should not depend on the fix.
    copyreg.pickle(CpuGenerator, lambda source: (CpuGenerator, *source.__reduce__()[1:]))
    undo.callback(copyreg.dispatch_table.pop, CpuGenerator)
    return undo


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


@generator.wrap(targets.SCRIPT_BUILTIN)
def _script_builtin(stock: Kernel, fn: Callable[..., Any]) -> str | None:
    return "aten::Generator" if fn is Generator or fn is CpuGenerator else stock(fn)
