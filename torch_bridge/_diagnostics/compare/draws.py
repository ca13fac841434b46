"""Comparing random results, whose values cannot agree: their dtype, finiteness and scale.

A measure that differs in one draw is drawn again. It counts only if every draw of the device lies
beyond every draw of the CPU. Two sides with one distribution, whichever, do that once in 90,000.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from statistics import median
from typing import NamedTuple

import torch

from torch_bridge._diagnostics.call import Call
from torch_bridge._diagnostics.compare.agreement import Kind, Mismatch, find_mismatch, sizes_of
from torch_bridge._runtime import state
from torch_bridge._runtime.dispatcher import OpOverload, tree_map_only

Results = Mapping[str, torch.Tensor]

_KINDS: tuple[Kind, ...] = ("nan", "infinity", "scale")
_DRAWS = 10
# Scales that are nearer than this ratio agree.
_MARGIN = 1.2


class _Measures(NamedTuple):
    nans: int
    infinities: int
    scale: float


def is_random(op: OpOverload) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def without_generator(call: Call) -> Call:
    """For a run of our own, which must not advance the user's generator."""
    return Call(call.op, *tree_map_only(torch.Generator, lambda _: None, call[1:]))


def random_op_mismatch(on_cpu: Call, on_device: Call) -> Mismatch | None:
    """Compare the first result of a random op. Neither call's arguments change."""
    on_cpu, on_device = without_generator(on_cpu), without_generator(on_device)
    pairs = (({"": on_cpu.run()[0]}, {"": _draw(on_device)}) for _ in itertools.count())
    with torch.random.fork_rng(devices=[]):
        try:
            first = cpu, device = next(pairs)
        except Exception:  # if it is the device's error, the program is about to meet it
            return None
        if cpu[""].shape != device[""].shape:
            return find_mismatch(cpu[""], device[""], {})
        return random_mismatches(itertools.chain([first], pairs), {}).get("")


def random_mismatches(
    pairs: Iterable[tuple[Results, Results]],
    noise: Mapping[str, float],
    *,
    may_be_seeded: bool = False,
) -> dict[str, Mismatch]:
    """Compare draws of the CPU's and the device's results, taking no more than it needs.

    Args:
        pairs: Independent draws of both sides.
        noise: By name, a difference in scale that is only rounding.
        may_be_seeded: Whether a side may repeat one draw, which then says nothing of its scale.
    """
    found: dict[str, Mismatch] = {}
    doubts: dict[str, list[tuple[_Measures, _Measures]]] = {}
    for number, (cpu, device) in enumerate(itertools.islice(pairs, _DRAWS)):
        for name in list(doubts if number else cpu):
            draws = doubts.pop(name, [])
            if name not in cpu or name not in device:  # as after a random branch
                continue
            if not number and cpu[name].dtype != device[name].dtype:
                dtypes = f"{cpu[name].dtype} on the CPU, {device[name].dtype} on the device"
                found[name] = Mismatch("dtype", f"the dtype is {dtypes}")
                continue
            draws.append((_measure(cpu[name]), _measure(device[name])))
            if next(_mismatches(draws, noise.get(name, 0.0)), None):
                doubts[name] = draws
        if not doubts:
            break
    for name, draws in doubts.items():
        mismatch = next(_mismatches(draws, noise.get(name, 0.0)))
        repeats = any(len(set(side)) == 1 for side in zip(*draws, strict=True))
        if len(draws) == _DRAWS and not (may_be_seeded and repeats and mismatch.kind == "scale"):
            found[name] = mismatch
    return found


def _draw(call: Call) -> torch.Tensor:
    result = call.run()[0]
    if result.device.type == "xla":
        # The seed is a chain of nodes that each draw lengthens, which would compile each anew.
        state.restart_draws(str(result.device))
    return result.detach().cpu()


def _measure(x: torch.Tensor) -> _Measures:
    x = x.to_dense()
    scale = float(sizes_of(x).double().mean()) if x.numel() else 0.0
    return _Measures(int(x.isnan().sum()), int(x.isinf().sum()), scale)


def _mismatches(draws: list[tuple[_Measures, _Measures]], noise: float) -> Iterator[Mismatch]:
    """The measures in which all of one side's draws lie beyond all of the other's."""
    for index, what in enumerate(("number of NaNs", "number of infinities", "mean absolute value")):
        cpu, device = ([measures[index] for measures in side] for side in zip(*draws, strict=True))
        slack = noise if index == 2 else 0.0
        if min(cpu) > _MARGIN * max(device) + slack or min(device) > _MARGIN * max(cpu) + slack:
            detail = (
                f"over {len(draws)} draws, the {what} is about {median(cpu):.4g} on the CPU, "
                f"{median(device):.4g} on the device"
            )
            yield Mismatch(_KINDS[index], detail)
