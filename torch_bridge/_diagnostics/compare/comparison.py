"""`compare`: the same program on the CPU and on the device."""

import dataclasses
import functools
import io
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torch_bridge._diagnostics.compare import accuracy
from torch_bridge._diagnostics.compare.agreement import Tolerances, checked_tolerances
from torch_bridge._diagnostics.compare.draws import is_random
from torch_bridge._diagnostics.compare.program import Program
from torch_bridge._diagnostics.compare.progress import Progress
from torch_bridge._diagnostics.compare.remedy import (
    fix_added,
    fix_for,
    fix_for_fallback,
    fixes_of_derivative,
)
from torch_bridge._diagnostics.compare.replay import Replay
from torch_bridge._diagnostics.compare.report import Difference, Fallback, Report, difference_at
from torch_bridge._diagnostics.compare.script import reproduction
from torch_bridge._diagnostics.compare.ties import broken_ties
from torch_bridge._diagnostics.compare.whole import compare_whole
from torch_bridge._diagnostics.sites import Place
from torch_bridge._runtime import xla


def compare(fn_or_module: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Run `fn_or_module(*args, **kwargs)` on the CPU and on the device, and report differences.

    Each op that runs on the device runs again on the CPU with the same inputs, so rounding that is
    carried from earlier ops is never blamed. If all agree, the program's outputs are compared.

    The model and the inputs may be on either side. Copies of them are run, so they and the random
    state stay as they were. The fixes are on or off as `enable()` left them.

    Args:
        fn_or_module: The program. It runs several times.
        *args: Its inputs.
        **kwargs: Its keyword inputs. `Comparison` takes the options of the comparison itself.

    Returns:
        A `Report`, which is true if the two sides agree.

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
            device = xla.device()
        tolerances = (
            accuracy.on_device(self.tolerances) if device.type == "xla" else self.tolerances
        )
        program = Program(fn_or_module, args, kwargs, self.backward, device)
        with Progress() as progress:
            replay = Replay(device, tolerances, progress)
            outcome = program.op_by_op(replay)
            error = outcome.error
            differences = list(_differences(program, replay, tolerances, progress))
            notes = _reasons_against_whole(replay)
            if differences and error:
                notes.append(f"The run ended early, with a {type(error).__name__}.")
            elif error and (replay.without_cpu_kernel or replay.met_scan):
                raise error
            elif error or not (differences or notes):
                progress.show("running the whole program on both sides", at_once=True)
                program = dataclasses.replace(program, intended=frozenset(replay.intended))
                differences = compare_whole(program, tolerances, random=bool(replay.random))
                if error and not differences:
                    notes.append(f"Only the outputs were compared after this error: {error!r:.200}")
                if replay.random:
                    notes.append(
                        "Only the dtype, finiteness and scale of the outputs were compared, as "
                        f"they depend on random ops ({', '.join(sorted(replay.random))})."
                    )
        differences += broken_ties(outcome.modules, device)
        if replay.met_jagged:
            notes.append("The ops of jagged tensors were not checked one by one.")
        elif not replay.checked:
            notes.append("No op was checked: the program computed nothing on the device.")
        if replay.narrow_sums:
            notes.append(
                f"{replay.narrow_sums} float16 products are only as exact as a sum kept in "
                "float16; the CPU sums in float32. This counts as rounding."
            )
        script = None
        call = replay.findings[0].example if replay.findings else None
        if call and not (is_random(call.op) or call.op in replay.intended):
            script = reproduction(call, differences[0], device, tolerances)
        return Report(
            tuple(differences),
            tuple(_fallbacks(replay, device)),
            replay.checked,
            tuple(notes),
            len(replay.findings),
            script,
        )

    def assert_matches_cpu(
        self, fn_or_module: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> None:
        """`torch_bridge.assert_matches_cpu` with these options."""
        __tracebackhide__ = True
        report = self.compare(fn_or_module, *args, **kwargs)
        if not report.ok:
            raise AssertionError(str(report))


def _differences(
    program: Program, replay: Replay, tolerances: Tolerances, progress: Progress
) -> Iterator[Difference]:
    @functools.cache
    def places_left_by(fix: str) -> set[Place]:
        """A fix of a derivative runs other backward ops, so only the whole program can try it."""
        again = Replay(program.device, tolerances, progress)
        with fix_added(fix):
            has_failed = program.op_by_op(again).error
        judged = replay if has_failed else again
        return {judged.places[finding.site] for finding in judged.findings}

    fixes: dict[int, str | None] = {}
    for site, mismatch, example in replay.findings:
        if id(example) not in fixes:
            fixes[id(example)] = fix_for(example, program.device, tolerances)
        place, fix = replay.places[site], fixes[id(example)]
        if not fix and place.forward_op is not example.op and program.device.type == "xla":
            names = fixes_of_derivative(place.forward_op)
            fix = next((name for name in names if not _is_among(place, places_left_by(name))), None)
        yield difference_at(replay.sites[site], mismatch, fix)


def _is_among(place: Place, others: set[Place]) -> bool:
    """Whatever the op, as a fix may put others in its place."""
    return any(place._replace(forward_op=other.forward_op) == other for other in others)


def _fallbacks(replay: Replay, device: torch.device) -> Iterator[Fallback]:
    fixes: dict[int, str | None] = {id(None): None}
    for site, count, example in replay.on_host():
        if example is not None and id(example) not in fixes:
            fixes[id(example)] = fix_for_fallback(example, device)
        yield Fallback(**vars(site), count=count, fix=fixes[id(example)])


def _reasons_against_whole(replay: Replay) -> list[str]:
    """What keeps the whole program from being compared."""
    reasons = []
    if ops := sorted(replay.without_cpu_kernel):
        reasons.append(f"ops that cannot run on the CPU were skipped ({', '.join(ops)})")
    if ops := sorted(replay.other_choices):
        choices = "other ties or signs, or another undefined cast"
        reasons.append(f"the device chose {choices}, as it may ({', '.join(ops)})")
    if replay.met_scan:
        reasons.append("the ops inside torch_xla's `scan`, which `nn.GRU` uses, were skipped")
    if replay.used_autocast:
        reasons.append("autocast picks dtypes by device")
    return [f"The program's outputs were not compared: {reason}." for reason in reasons]
