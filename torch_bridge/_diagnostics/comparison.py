"""`compare`: the same program on the CPU and on the device."""

import contextlib
import dataclasses
import io
import math
import random
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_bridge._diagnostics.agreement import (
    Mismatch,
    Tolerances,
    checked_tolerances,
    exception_mismatch,
    find_mismatch,
    in_wider_dtype,
    is_inexact,
    tolerance_of,
)
from torch_bridge._diagnostics.progress import Progress
from torch_bridge._diagnostics.relocation import KeepOnCpu, Relocation
from torch_bridge._diagnostics.remedy import fix_for, fix_that_binds
from torch_bridge._diagnostics.replay import Replay
from torch_bridge._diagnostics.report import Difference, Fallback, Report
from torch_bridge._diagnostics.script import reproduction
from torch_bridge._diagnostics.sites import Site, is_users
from torch_bridge._graph import runtime
from torch_bridge._graph.torch_internals import keystr, tree_flatten_with_path

_CPU = torch.device("cpu")


def compare(fn_or_module: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Run `fn_or_module(*args, **kwargs)` on the CPU and on the device, and report differences.

    Each op that runs on the device runs again on the CPU with the same inputs, so rounding that is
    carried from earlier ops is never blamed. If all agree, the program's outputs are compared.

    The model and the inputs may be on either side. Copies of them are run, so they and the random
    state stay as they were. The fixes are on or off as `enable()` left them. Every keyword goes to
    the program; `Comparison` takes the options.

    >>> compare(torch.nn.Linear(4, 2), torch.ones(3, 4)).ok
    True
    """
    return Comparison().compare(fn_or_module, *args, **kwargs)


def assert_matches_cpu(fn_or_module: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """`compare` for a test suite: raise an AssertionError that holds the report, unless it is ok.

    >>> assert_matches_cpu(torch.softmax, torch.ones(2, 3), dim=1)
    """
    __tracebackhide__ = True
    Comparison().assert_matches_cpu(fn_or_module, *args, **kwargs)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Comparison:
    """`compare` and `assert_matches_cpu` with options.

    Attributes:
        backward: Also run a backward pass from the outputs that require a gradient. A program
            that calls `backward()` itself does not need this.
        tolerances: (rtol, atol) by dtype, in place of the defaults.
        device: The device to check; the XLA device by default. No other needs torch_xla.

    >>> loose = Comparison(backward=True, tolerances={torch.float32: (1e-3, 1e-5)})
    >>> loose.compare(torch.nn.Linear(4, 2), torch.ones(3, 4)).ok
    True
    """

    backward: bool = False
    tolerances: Tolerances = dataclasses.field(default_factory=dict)
    device: torch.device | str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "tolerances", checked_tolerances(self.tolerances))
        if self.device is not None:
            object.__setattr__(self, "device", torch.device(self.device))

    def compare(self, fn_or_module: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
        """`torch_bridge.compare` with these options."""
        if not callable(fn_or_module):
            kind = type(fn_or_module).__name__
            raise TypeError(f"compare takes a function or a module, then its inputs; got a {kind}")
        for value in (*args, *kwargs.values()):
            if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
                kind = type(value).__name__
                raise TypeError(f"the program runs more than once, so pass a list, not a {kind}")
        device = torch.device(self.device or "xla")
        if device.type == "xla" and device.index is None:
            device = runtime.device()
        program = _Program(fn_or_module, args, kwargs, self.backward, device)
        with Progress() as progress:
            replay = Replay(device, self.tolerances, progress)
            error = program.run(device, replay).error
            differences = list(self._differences(replay, device))
            notes = _reasons_against_whole(replay)
            if differences and error:
                notes.append(f"The run ended early, with a {type(error).__name__}.")
            elif error and (replay.without_cpu_kernel or replay.met_scan):
                raise error
            elif error or not (differences or notes):
                progress.show("running the whole program on both sides", at_once=True)
                differences = self._compare_whole(program)
                if error and not differences:
                    notes.append(f"Only the outputs were compared after this error: {error!r:.200}")
        if not replay.checked:
            notes.append("No op was checked: the program computed nothing on the device.")
        if replay.narrow_sums:
            notes.append(
                f"{replay.narrow_sums} float16 products are only as exact as a sum kept in "
                "float16; the CPU sums in float32. This counts as rounding."
            )
        fallbacks = [
            Fallback(**vars(replay.sites[site]), count=count, fix=fix_that_binds(op))
            for (site, op), count in replay.fallbacks.items()
        ]
        script = None
        if replay.findings:
            call = replay.findings[0].example
            script = reproduction(call, differences[0], device, self.tolerances)
        return Report(tuple(differences), tuple(fallbacks), replay.checked, tuple(notes), script)

    def assert_matches_cpu(
        self, fn_or_module: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> None:
        """`torch_bridge.assert_matches_cpu` with these options."""
        __tracebackhide__ = True
        report = self.compare(fn_or_module, *args, **kwargs)
        if not report.ok:
            raise AssertionError(str(report))

    def _differences(self, replay: Replay, device: torch.device) -> Iterator[Difference]:
        fixes: dict[tuple[int, object], str | None] = {}
        for site, mismatch, example in replay.findings:
            forward_op = replay.places[site].forward_op
            if (key := (id(example), forward_op)) not in fixes:
                fixes[key] = fix_for(example, forward_op, device, self.tolerances)
            yield _difference(replay.sites[site], mismatch, fixes[key])

    def _compare_whole(self, program: "_Program") -> list[Difference]:
        """Find what no single op shows: fusion, a branch on the device, or rounding that grows."""
        cpu = program.run(_CPU, KeepOnCpu(program.device))
        device = program.run(program.device)
        if mismatch := exception_mismatch(cpu.error, device.error):
            site = Site("the program", None, _raised_at(device.error or cpu.error), False)
            return [_difference(site, mismatch)]
        if cpu.error:
            raise cpu.error
        # A gradient that is zero in theory holds only rounding, on the scale of the others.
        scale = max(map(_magnitude, cpu.gradients.values()), default=0.0)
        return [
            *self._compare_results(cpu.outputs, device.outputs, scale=None),
            *self._compare_results(cpu.gradients, device.gradients, scale=scale),
        ]

    def _compare_results(
        self, cpu: dict[str, torch.Tensor], device: dict[str, torch.Tensor], scale: float | None
    ) -> Iterator[Difference]:
        for name in cpu | device:
            mismatch: Mismatch | None
            if name in cpu and name in device:
                # Rounding adds up over a program, so half of the digits must agree.
                rtol = math.sqrt(tolerance_of(cpu[name].dtype, self.tolerances)[0])
                slack = rtol * (_magnitude(cpu[name]) if scale is None else scale)
                mismatch = find_mismatch(cpu[name], device[name], self.tolerances, [slack])
            else:
                mismatch = Mismatch(
                    "shape", f"only the {'CPU' if name in cpu else 'device'} has it"
                )
            if mismatch:
                yield _difference(Site(name, None, None, backward=scale is not None), mismatch)


class _Outcome(NamedTuple):
    outputs: dict[str, torch.Tensor]
    gradients: dict[str, torch.Tensor]
    error: Exception | None = None


@dataclasses.dataclass(frozen=True)
class _Program:
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    backward: bool
    device: torch.device

    def run(self, device: torch.device, mode: Any = None) -> _Outcome:
        """Run a fresh copy on `device`, under `mode`, and bring its results to the CPU."""
        relocation = Relocation(device)
        fn = relocation.copy(self.fn, "")
        args = relocation.copy(self.args, "args", private=True)
        kwargs = relocation.copy(self.kwargs, "kwargs", private=True)
        with (
            _fork_rng(self.device),
            torch.set_grad_enabled(self.backward or torch.is_grad_enabled()),
        ):
            try:
                with mode or contextlib.nullcontext():
                    outputs = _tensors_in(fn(*args, **kwargs), "output")
                    roots = [output for output in outputs.values() if output.requires_grad]
                    if self.backward and roots:
                        torch.autograd.backward(roots, _cotangents(roots))
                leaves = [(name, x) for name, x in relocation.tensors if x.is_leaf]
                gradients = {f"gradient of {n}": x.grad for n, x in leaves if x.grad is not None}
                if device.type == "xla":
                    runtime.compute(
                        [x for x in (outputs | gradients).values() if x.device == device]
                    )
                outcome = _Outcome(_on_cpu(outputs), _on_cpu(gradients))
            except Exception as error:
                return _Outcome({}, {}, error)
        if self.backward and not roots:
            raise ValueError(
                "backward=True needs an output that requires a gradient, and there is none. "
                "Call `requires_grad_()` on an input or on the model."
            )
        return outcome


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
def _fork_rng(device: torch.device) -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        if device.type == "xla":
            restore.enter_context(runtime.fork_rng())
        elif device.type != "cpu":
            restore.enter_context(torch.random.fork_rng([device], device_type=device.type))
        yield


def _magnitude(x: torch.Tensor) -> float:
    """The largest value in `x` that is not a mask."""
    if not x.numel() or not is_inexact(x):
        return 0.0
    sizes = in_wider_dtype(x.to_dense()).abs()
    return float(torch.where(sizes < torch.finfo(x.dtype).max / 2, sizes, 0).max())


def _reasons_against_whole(replay: Replay) -> list[str]:
    """What keeps the whole program from being compared."""
    reasons = []
    if replay.random:
        reasons.append(f"random ops were skipped ({', '.join(sorted(replay.random))})")
    if ops := sorted(replay.without_cpu_kernel):
        reasons.append(f"ops that cannot run on the CPU were skipped ({', '.join(ops)})")
    if ops := sorted(replay.other_choices):
        reasons.append(f"the device chose other ties or signs, as it may ({', '.join(ops)})")
    if replay.met_scan:
        reasons.append("the ops inside torch_xla's `scan`, which `nn.GRU` uses, were skipped")
    if replay.used_autocast:
        reasons.append("autocast picks dtypes by device")
    return [f"The program's outputs were not compared: {reason}." for reason in reasons]


def _difference(site: Site, mismatch: Mismatch, fix: str | None = None) -> Difference:
    return Difference(**vars(site), **vars(mismatch), fix=fix)


def _raised_at(error: Exception | None) -> str | None:
    frames = traceback.walk_tb(error.__traceback__ if error else None)
    sources = [f"{frame.f_code.co_filename}:{line}" for frame, line in frames if is_users(frame)]
    return sources[-1] if sources else None
