"""Run a cell's trials on the CPU and on the device, and give the verdict."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch

from torch_bridge._runtime import xla

from .agreement import difference
from .cells import Trial
from .placement import Place, on_host, tensors_in, unmoved
from .refusals import is_refusal
from .results import Verdict


def judge(trials: Iterable[Trial], *, show_inputs_of: str | None = None) -> Verdict:
    """With `show_inputs_of`, print each fault and its inputs under that heading."""
    # Imported late, because torch_xla reads the environment that the runner sets.
    import torch_xla
    from torch_xla.debug import metrics

    device = torch_xla.device()  # a CPU backward before this would break every XLA backward
    metrics.clear_counters()
    faults, tried = {}, False
    for trial in trials:
        if not (answers := _cpu_answers(trial)):
            continue
        tried |= trial.suffices
        if (fault := _fault(trial, answers, device)) and trial.label not in faults:
            faults[trial.label] = fault
            if show_inputs_of:
                print(f"{show_inputs_of} [{trial.label}] {fault}\n  {_inputs(trial)}", flush=True)
    kinds = {fault.partition(":")[0] for fault in faults.values()}
    fallbacks = xla.fallback_counts().keys() - {xla.ITEM}  # reading a number back is no fallback
    status = min(kinds, default="match") if tried else "untried"  # "raises" before "wrong"
    return Verdict(status, faults, sorted(fallbacks))


def _cpu_answers(trial: Trial) -> list[list[Any]]:
    """Empty if the CPU refuses the input, or if XLA has no type for the result."""
    first = _cpu_answer(trial, unmoved)
    if first is None or any(getattr(output, "dtype", None) == torch.complex32 for output in first):
        return []
    others = (_cpu_answer(trial, place) for place in trial.other_places)
    return [first, *(answer for answer in others if answer is not None)]


def _cpu_answer(trial: Trial, place: Place) -> list[Any] | None:
    try:
        return on_host(trial.run(place))
    except Exception as error:
        if is_refusal(error):
            return None
        raise


def _fault(trial: Trial, answers: list[list[Any]], device: torch.device) -> str | None:
    try:
        got = on_host(trial.run(lambda tensor: tensor.to(device)))
        for tensor in tensors_in(got):  # torch_xla can return a CPU tensor that raises when used
            torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        return f"raises: {first_line[:160] or repr(error)}"
    found = difference(got, answers, trial.dtype, trial.sums, trial.tolerances)
    return found and f"wrong: {found}"


def _inputs(trial: Trial) -> list[Any]:
    """Without the OpInfo record, whose text runs to pages."""
    return [argument for argument in trial.run.args if not dataclasses.is_dataclass(argument)]
