"""Comparing whole runs, for what no single op shows: fusion, a branch, or rounding that grows."""

import dataclasses
import itertools
import math
import traceback
from collections.abc import Iterator

import torch

from torch_bridge._diagnostics.compare.agreement import (
    Mismatch,
    Tolerances,
    exception_mismatch,
    find_mismatch,
    is_inexact,
    sizes_of,
    tolerance_of,
)
from torch_bridge._diagnostics.compare.draws import random_mismatches
from torch_bridge._diagnostics.compare.program import Outcome, Program
from torch_bridge._diagnostics.compare.remedy import fix_found_by_trial
from torch_bridge._diagnostics.compare.report import Difference, difference_at
from torch_bridge._diagnostics.sites import Site, is_users


def compare_whole(program: Program, tolerances: Tolerances, *, random: bool) -> list[Difference]:
    """The outputs and gradients that differ, with the fix that makes them all agree."""
    cpu = program.on_cpu()
    differences = _differences(program, cpu, tolerances, random)
    if not differences or program.device.type != "xla" or cpu.error:
        return differences
    fix = fix_found_by_trial(lambda: not _differences(program, cpu, tolerances, random))
    return [dataclasses.replace(difference, fix=fix) for difference in differences]


def _differences(
    program: Program, cpu: Outcome, tolerances: Tolerances, random: bool
) -> list[Difference]:
    device = program.on_device()
    if mismatch := exception_mismatch(cpu.error, device.error):
        site = Site("the program", None, _raised_at(device.error or cpu.error), False)
        return [difference_at(site, mismatch)]
    if cpu.error:
        raise cpu.error
    rounding = _rounding(cpu, tolerances)
    if random:
        later = ((program.on_cpu(seed), program.on_device(seed)) for seed in itertools.count(1))
        pairs = ((_results(a), _results(b)) for a, b in itertools.chain([(cpu, device)], later))
        noise = {name: rounding[name] for name in cpu.gradients}
        found = random_mismatches(pairs, noise, may_be_seeded=True)
    else:
        found = dict(_mismatches(_results(cpu), _results(device), tolerances, rounding))
    gradients = cpu.gradients | device.gradients
    return [difference_at(Site(name, None, None, name in gradients), found[name]) for name in found]


def _results(outcome: Outcome) -> dict[str, torch.Tensor]:
    return outcome.outputs | outcome.gradients


def _rounding(cpu: Outcome, tolerances: Tolerances) -> dict[str, float]:
    """Rounding adds up over a program, so only half of the digits must agree."""
    scales = {name: _magnitude(output) for name, output in cpu.outputs.items()}
    # A gradient that is zero in theory holds only rounding, on the scale of the others.
    scales |= dict.fromkeys(cpu.gradients, max(map(_magnitude, cpu.gradients.values()), default=0))
    return {
        name: math.sqrt(tolerance_of(result.dtype, tolerances)[0]) * scales[name]
        for name, result in _results(cpu).items()
    }


def _mismatches(
    cpu: dict[str, torch.Tensor],
    device: dict[str, torch.Tensor],
    tolerances: Tolerances,
    rounding: dict[str, float],
) -> Iterator[tuple[str, Mismatch]]:
    for name in cpu | device:
        if name not in cpu or name not in device:
            yield name, Mismatch("shape", f"only the {'CPU' if name in cpu else 'device'} has it")
        elif mismatch := find_mismatch(cpu[name], device[name], tolerances, [rounding[name]]):
            yield name, mismatch


def _magnitude(x: torch.Tensor) -> float:
    return float(sizes_of(x).max()) if x.numel() and is_inexact(x) else 0.0


def _raised_at(error: Exception | None) -> str | None:
    frames = traceback.walk_tb(error.__traceback__ if error else None)
    sources = [f"{frame.f_code.co_filename}:{line}" for frame, line in frames if is_users(frame)]
    return sources[-1] if sources else None
