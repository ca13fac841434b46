"""When a result counts as the CPU's."""

from collections.abc import Mapping
from typing import Any

import torch

Tolerances = Mapping[torch.dtype, float]
TOLERANCE = {torch.float64: 1e-6, torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 6e-2}


def tolerance_of(dtype: torch.dtype, tolerances: Tolerances = TOLERANCE) -> float:
    return tolerances.get(dtype, tolerances[torch.float32])


def difference(
    got: list[Any],
    answers: list[list[Any]],
    dtype: torch.dtype,
    sums: bool = False,
    tolerances: Tolerances = TOLERANCE,
) -> str | None:
    """Describe the first element that equals none of the CPU's answers.

    The first answer sets the dtypes and shapes.
    """
    if len(got) != len(answers[0]):
        return f"{len(got)} outputs, CPU has {len(answers[0])}"
    for index, (mine, want) in enumerate(zip(got, answers[0], strict=True)):
        if not torch.is_tensor(want):
            if torch.is_tensor(mine) and mine.numel() != 1:
                return f"returned a tensor, CPU {want!r}"
            both_nan = mine != mine and want != want
            if mine != want and not both_nan:
                return f"returned {mine!r}, CPU {want!r}"
            continue
        if not torch.is_tensor(mine):
            return f"returned {mine!r}, CPU a tensor"
        if (mine.dtype, mine.shape) != (want.dtype, want.shape):
            return f"{mine.dtype}{list(mine.shape)}, CPU {want.dtype}{list(want.shape)}"
        right = torch.zeros(want.shape, dtype=torch.bool)
        for answer in answers:
            if len(answer) == len(got) and answer[index].shape == want.shape:
                right |= _agree(mine, answer[index].to(want.dtype), dtype, sums, tolerances)
        if not right.all():
            at = int((~right).flatten().nonzero()[0])
            return f"output {index}[{at}] is {mine.flatten()[at]}, CPU {want.flatten()[at]}"
    return None


def _agree(
    got: torch.Tensor, want: torch.Tensor, dtype: torch.dtype, sums: bool, tolerances: Tolerances
) -> torch.Tensor:
    if want.is_complex():
        got, want = (torch.view_as_real(t.resolve_conj()) for t in (got, want))
        return _agree(got, want, dtype, sums, tolerances).all(-1)
    if not want.is_floating_point():
        return got == want
    tolerance = max(tolerances.get(dtype, 0), tolerance_of(want.dtype, tolerances))
    scale = want.double().nan_to_num(0, 0, 0).abs().max().item() if sums and want.numel() else 1
    margin = tolerance * max(scale, 1)  # a sum's error follows its terms, not its result
    return torch.isclose(got.double(), want.double(), tolerance, margin, equal_nan=True)
