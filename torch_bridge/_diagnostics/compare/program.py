"""One run of a user's program, on the CPU or on the device."""

import contextlib
import dataclasses
import random
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from torch_bridge._diagnostics.compare.intended import Intending
from torch_bridge._diagnostics.compare.relocation import Relocation
from torch_bridge._runtime import xla
from torch_bridge._runtime.dispatcher import OpOverload, keystr, tree_flatten_with_path, tree_map

# A run rebinds the program's variables and sets the random state back, for the whole process.
_one_run = threading.RLock()


class Outcome(NamedTuple):
    """The results of a run, on the CPU and by name, or its error."""

    outputs: dict[str, torch.Tensor]
    gradients: dict[str, torch.Tensor]
    error: Exception | None
    # The user's own modules, of which the run had copies.
    modules: list[tuple[str, torch.nn.Module]]


@dataclasses.dataclass(frozen=True)
class Program:
    """A call, and the device that it is checked on. Each run has fresh copies of both."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    backward: bool
    device: torch.device
    # The ops for which a run on the CPU takes our answer, as it has no single one.
    intended: frozenset[OpOverload] = frozenset()

    def on_cpu(self, seed: int | None = None) -> Outcome:
        answers = Intending(self.intended) if self.intended else contextlib.nullcontext()
        with torch.compiler.set_stance("force_eager"), answers:
            return self._run(torch.device("cpu"), _KeepOnCpu(self.device), seed)

    def on_device(self, seed: int | None = None) -> Outcome:
        return self._run(self.device, contextlib.nullcontext(), seed)

    def op_by_op(self, tracer: contextlib.AbstractContextManager[Any]) -> Outcome:
        with torch.compiler.set_stance("force_eager"):
            return self._run(self.device, tracer, None)

    def _run(
        self, device: torch.device, mode: contextlib.AbstractContextManager[Any], seed: int | None
    ) -> Outcome:
        relocation = Relocation(device)
        with (
            _one_run,
            relocation.copies(self.fn, self.args, self.kwargs) as (fn, args, kwargs),
            fork_rng(self.device, seed),
            torch.set_grad_enabled(self.backward or torch.is_grad_enabled()),
        ):
            try:
                with mode:
                    outputs = _tensors_in(fn(*args, **kwargs), "output")
                    roots = [output for output in outputs.values() if output.requires_grad]
                    if self.backward and roots:
                        torch.autograd.backward(roots, _cotangents(roots))
                leaves = [(name, x) for name, x in relocation.tensors if x.is_leaf]
                gradients = {f"gradient of {n}": x.grad for n, x in leaves if x.grad is not None}
                if device.type == "xla":
                    xla.compute([x for x in (outputs | gradients).values() if x.device == device])
                outcome = Outcome(_on_cpu(outputs), _on_cpu(gradients), None, relocation.modules)
            except Exception as error:
                return Outcome({}, {}, error, relocation.modules)
        if self.backward and not roots:
            raise ValueError(
                "backward=True needs an output that requires a gradient, and there is none. "
                "Call `requires_grad_()` on an input or on the model."
            )
        return outcome


class _KeepOnCpu(TorchFunctionMode):
    """Runs a program on the CPU even where it names its device, as in `x.to(device)`."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._type = device.type

    def __torch_function__(
        self, fn: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # The device's own package, as in `torch_xla.sync()`, must still find its device.
        if not sys._getframe(1).f_globals.get("__name__", "").startswith(f"torch_{self._type}"):
            args, kwargs = tree_map(self._to_cpu, (args, kwargs))
        return fn(*args, **(kwargs or {}))

    def _to_cpu(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value if value.is_cpu or value.device.type != self._type else value.cpu()
        names_device = isinstance(value, str | torch.device)
        return "cpu" if names_device and str(value).partition(":")[0] == self._type else value


def _tensors_in(value: Any, name: str) -> dict[str, torch.Tensor]:
    """The tensors and numbers of a nested result, by path."""
    if isinstance(value, torch.Tensor):
        parts = value.unbind() if value.is_nested else None
        return {name: value} if parts is None else _tensors_in(parts, name)
    if isinstance(value, bool | int | float | complex | np.number | np.bool_ | np.ndarray):
        is_numeric = np.asarray(value).dtype.kind in "biufc"
        dtype = torch.float32 if type(value) is float else None  # most come from `item()`
        return {name: torch.tensor(value, dtype=dtype)} if is_numeric else {}
    if isinstance(value, Mapping):
        members = [(f"[{key!r}]", member) for key, member in value.items()]
    elif dataclasses.is_dataclass(value):
        members = [(f".{f.name}", getattr(value, f.name)) for f in dataclasses.fields(value)]
    else:
        children, _ = tree_flatten_with_path(value, is_leaf=lambda x: x is not value)
        members = [(keystr(path), member) for path, member in children if path]
    return {k: x for step, member in members for k, x in _tensors_in(member, name + step).items()}


def _on_cpu(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: tensor.detach().cpu() for name, tensor in tensors.items()}


def _cotangents(outputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """1 for a loss. Otherwise random, as the gradient of a softmax's or a norm's sum is zero."""
    generator = torch.Generator().manual_seed(0)
    draws = [
        torch.randn(y.shape, generator=generator) if y.ndim else torch.ones(()) for y in outputs
    ]
    return [draw.to(y.dtype).to(y.device) for draw, y in zip(draws, outputs, strict=True)]


@contextlib.contextmanager
def fork_rng(device: torch.device, seed: int | None) -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        if device.type == "xla":
            restore.enter_context(xla.fork_rng())
        elif device.type != "cpu":
            restore.enter_context(torch.random.fork_rng([device], device_type=device.type))
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed)
            torch.manual_seed(seed)
            if device.type == "xla":
                xla.torch_xla().manual_seed(seed)
        yield
