"""Whether the device's results for one op are the CPU's, where the CPU's are defined."""

from typing import Any, NamedTuple

import torch

from torch_bridge._diagnostics.call import Call
from torch_bridge._diagnostics.compare.agreement import Mismatch, Tolerances, find_mismatch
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
# Results that hold vectors whose sign is free, with the axis that the vectors lie along.
_VECTOR_AXES = {("_linalg_eigh", 1): -2, ("_linalg_svd", 0): -2, ("_linalg_svd", 2): -1}


class Verdict(NamedTuple):
    mismatch: Mismatch | None
    # Whether the results agree only if the device kept a float16 sum in float16.
    narrow_sum: bool = False
    # Whether the device chose another right answer, so that later results may differ.
    other_choice: bool = False


def judge(call: Call, expected: list[Any], actual: list[Any], tolerances: Tolerances) -> Verdict:
    """Compare the `results` that the CPU call `call` gave with those of the device."""
    narrow_sum = other_choice = False
    for index, (cpu, device) in enumerate(zip(expected, actual, strict=False)):
        if index in note_indices(call) or cpu is None or device is None:
            continue
        cpu, device = torch.as_tensor(cpu), torch.as_tensor(device)
        if index == 1 and _breaks_ties_freely(call) and _pick_alike(call, cpu, device):
            other_choice |= not torch.equal(cpu, device)
            continue
        axis = _VECTOR_AXES.get((name_of(call.op), index))
        if axis and (cpu.shape, cpu.dtype) == (device.shape, device.dtype):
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
    return name_of(call.op) in ("sort", "topk") and not call.kwargs.get("stable")


def _pick_alike(call: Call, cpu: torch.Tensor, device: torch.Tensor) -> bool:
    """Whether two sets of indices pick equal values from the op's input."""
    dim = call.arguments().get("dim", -1)
    try:
        picked = call.args[0].gather(dim, cpu), call.args[0].gather(dim, device)
    except RuntimeError:  # the device's indices are out of range
        return False
    ordered = device.sort(dim).values
    if device.ndim and (ordered.diff(dim=dim) == 0).any():  # an element was picked twice
        return False
    return cpu.dtype == device.dtype and not find_mismatch(*picked, tolerances={})
