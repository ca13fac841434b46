"""Whether the device's results for one op are the CPU's, where the CPU's are defined."""

from typing import Any, NamedTuple

import torch

from torch_bridge._diagnostics.call import Call
from torch_bridge._diagnostics.compare import intended
from torch_bridge._diagnostics.compare.agreement import (
    Mismatch,
    Tolerances,
    exception_mismatch,
    find_mismatch,
)
from torch_bridge._diagnostics.compare.rounding import allowances, narrow_sum_allowances
from torch_bridge._runtime.dispatcher import (
    name_of,
    schema_of,
)

# After their first result these keep notes for their backward op, which each device writes in
# its own way. The CPU's backward op is given the CPU's notes.
_KEEP_NOTES = frozenset(
    [
        "_ctc_loss",
        "_embedding_bag",
        "_embedding_bag_forward_only",
        "_native_batch_norm_legit",
        "_native_batch_norm_legit_no_training",
        "log_sigmoid_forward",
        "multilabel_margin_loss_forward",
        "native_batch_norm",
        "native_group_norm",
        "native_layer_norm",
        "nll_loss2d_forward",
        "nll_loss_forward",
    ]
)
_PICK_ELEMENTS = frozenset(["kthvalue", "median", "mode", "nanmedian", "sort", "topk"])
# Results that hold vectors whose sign is free, with the axis that the vectors lie along.
_VECTOR_AXES = {("_linalg_eigh", 1): -2, ("_linalg_svd", 0): -2, ("_linalg_svd", 2): -1}


class Verdict(NamedTuple):
    mismatch: Mismatch | None
    # Whether the results agree only if the device kept a float16 sum in float16.
    narrow_sum: bool = False
    # Whether the device chose another right answer, so that later results may differ.
    other_choice: bool = False
    # Whether it was judged by our answer, as the CPU has no single one.
    is_intended: bool = False


def judge_outcome(
    call: Call, expected: list[Any] | Exception, actual: list[Any], tolerances: Tolerances
) -> Verdict:
    """Set the device's results against the CPU's, and if they differ, against any of our own."""
    if isinstance(expected, Exception):
        verdict = Verdict(exception_mismatch(expected, None))
    else:
        is_unset = intended.is_partly_unset(call)
        verdict = Verdict(None) if is_unset else _judge(call, expected, actual, tolerances)
        if not (verdict.mismatch or is_unset):
            return verdict
    if not intended.has_answer(call):
        return verdict
    ours = intended.Intended(*call)
    try:
        answer = ours.run()
    except RuntimeError:  # the arguments are bad in any case
        return verdict
    return _judge(ours, answer, actual, tolerances)._replace(is_intended=True)


def _judge(call: Call, expected: list[Any], actual: list[Any], tolerances: Tolerances) -> Verdict:
    """Compare the `results` that the CPU call `call` gave with those of the device."""
    narrow_sum = other_choice = False
    for index, (cpu, device) in enumerate(zip(expected, actual, strict=False)):
        if index in note_indices(call) or cpu is None or device is None:
            continue
        cpu, device = torch.as_tensor(cpu), torch.as_tensor(device)
        is_alike = (cpu.shape, cpu.dtype) == (device.shape, device.dtype)
        if is_alike and (undefined := intended.undefined_elements(call, cpu)) is not None:
            other_choice |= bool((undefined & (cpu != device)).any())
            cpu = torch.where(undefined, device, cpu)
        if is_alike and _is_in_any_order(call):
            other_choice |= not torch.equal(cpu, device)
            cpu, device = (_by_value(call, x, index) for x in (cpu, device))
        if index == 1 and _breaks_ties_freely(call) and _pick_alike(call, cpu, device):
            other_choice |= not torch.equal(cpu, device)
            continue
        axis = _VECTOR_AXES.get((name_of(call.op), index))
        if axis and is_alike:
            phases = (cpu * device.conj()).sum(axis, keepdim=True).sgn()
            other_choice |= bool(((phases - 1).abs() > 1e-3).any())
            device = device * phases
        slack = allowances(call, index, cpu, tolerances)
        if mismatch := find_mismatch(cpu, device, tolerances, slack):
            slack = narrow_sum_allowances(call, index, cpu, tolerances)
            if find_mismatch(cpu, device, tolerances, slack):
                return Verdict(mismatch)
            narrow_sum = True
    return Verdict(None, narrow_sum, other_choice)


def note_indices(call: Call) -> range:
    """Which results are only notes for the backward op."""
    keeps_notes = name_of(call.op) in _KEEP_NOTES and call.cotangent is None
    return range(1, len(schema_of(call.op).returns) if keeps_notes else 1)


def _breaks_ties_freely(call: Call) -> bool:
    return name_of(call.op) in _PICK_ELEMENTS and not call.kwargs.get("stable")


def _is_in_any_order(call: Call) -> bool:
    return name_of(call.op) == "topk" and not call.arguments().get("sorted", True)


def _by_value(call: Call, result: torch.Tensor, index: int) -> torch.Tensor:
    """The values of a `topk`, or its indices, in the order of the values."""
    source, dim = call.args[0], call.arguments().get("dim", -1)
    last = source.shape[dim] - 1 if source.ndim else 0
    values = source.gather(dim, result.clamp(0, last)) if index else result
    return result.gather(dim, values.argsort(dim))


def _pick_alike(call: Call, cpu: torch.Tensor, device: torch.Tensor) -> bool:
    """Whether two sets of indices pick equal values from the op's input."""
    dim = call.arguments().get("dim", -1)
    if cpu.shape != device.shape:
        return False
    if cpu.ndim < call.args[0].ndim:
        cpu, device = cpu.unsqueeze(dim), device.unsqueeze(dim)
    try:
        picked = call.args[0].gather(dim, cpu), call.args[0].gather(dim, device)
    except RuntimeError:  # the device's indices are out of range
        return False
    ordered = device.sort(dim).values
    if device.ndim and (ordered.diff(dim=dim) == 0).any():  # an element was picked twice
        return False
    return cpu.dtype == device.dtype and not find_mismatch(*picked, tolerances={})
