"""Every operator at eight dtypes and in its float32 gradient, on plain samples and edge values."""

import math
import random
import re
from collections.abc import Iterator
from functools import partial
from math import inf, nan
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from ..cells import Column, Trial
from ..opinfo import BinaryUfuncInfo, OpInfo, UnaryUfuncInfo
from ..placement import in_float64, is_float_tensor, strided
from .operators import (
    COUNTING,
    SAMPLES,
    Call,
    defined_operators,
    first_gradient,
    has_gradient,
    name_of,
    results,
    samples,
    some,
    supports,
)

DTYPES = ("float32", "bfloat16", "float16", "float64", "int64", "int32", "int8", "uint8")
PLAIN = "plain"  # the label of a sample as it comes, which its edited forms follow

# These only pick, move or replace values: limits cannot overflow in them, and nothing is rounded.
SELECTING = re.compile(
    r"(?!.*softm).*(max|min|sort|topk|median|mode|kthvalue|unique|search|bucket|isin|equal|^tri[lu]$"
    r"|fill|pad|where|clamp|diag|nonzero|\ba(ll|ny)$|gather|take|index_select|masked_s|nan_to_num)"
)
# The CPU runs these in float32 for float16 input, so a few hundred, squared, does not overflow.
SQUARING = re.compile(r"norm|var|std|dist|similarity")
# Integer tensors after the first are usually indices; in these operators they are values.
VALUE_ARGUMENTS = re.compile(r"^(equal|isin|clamp|where|bucketize|masked_fill)")
# The edges, quantiles, filters and grids of these stay finite.
FINITE_ARGUMENTS = re.compile(r"bucketize|histogram|quantile|conv|grid_sampl")


def value_trials(dtype: torch.dtype, op: OpInfo, rng: random.Random) -> Iterator[Trial]:
    for label, call in _calls(op, dtype, rng):
        yield _trial(op, label, dtype, partial(results, op, call))


def gradient_trials(op: OpInfo, rng: random.Random) -> Iterator[Trial]:
    for label, call in _calls(op, torch.float32, rng):
        if label in ("limits", "grid"):  # a derivative may overflow in any order
            call = Call(tree_map(_tamed, call.args), call.kwargs)
        yield _trial(op, label, torch.float32, partial(first_gradient, op, call))


def _trial(op: OpInfo, label: str, dtype: torch.dtype, run: partial) -> Trial:
    others = (strided,) if SELECTING.match(name_of(op)) else (strided, in_float64)
    return Trial(label, dtype, run, others, sums="conv" in op.name, suffices=label != PLAIN)


def _calls(op: OpInfo, dtype: torch.dtype, rng: random.Random) -> Iterator[tuple[str, Call]]:
    elementwise = isinstance(op, UnaryUfuncInfo | BinaryUfuncInfo)
    for call in some(samples(op, dtype), 1 if elementwise else SAMPLES, rng):
        yield PLAIN, call
        if elementwise:
            operands = _grid(op, dtype, rng)
            yield "grid", Call((*operands, *call.args[len(operands) :]), call.kwargs)
        else:
            yield from _edited(op, dtype, call, rng)


def _grid(op: OpInfo, dtype: torch.dtype, rng: random.Random) -> list[torch.Tensor]:
    """Every edge value (every pair, for a binary operator) beside a few ordinary ones."""
    if dtype.is_floating_point:
        ordinary = [1, -1, 2, -3, 0.5, round(rng.uniform(-8, 8), 2)]
        values = [nan, inf, -inf, 0.0, -0.0, *_limits(dtype)[:2], *ordinary]
    else:
        values = [*_limits(dtype), 1, 2, rng.randint(3, 7), *([-2] if dtype.is_signed else [])]
    row = torch.tensor(values, dtype=dtype)
    if isinstance(op, UnaryUfuncInfo):
        return [row]
    left, right = torch.cartesian_prod(row, row).T.contiguous()
    if not dtype.is_floating_point and COUNTING.search(op.name):
        right = right.abs().clamp_min(0) % 7
    return [left, right]


def _edited(
    op: OpInfo, dtype: torch.dtype, call: Call, rng: random.Random
) -> Iterator[tuple[str, Call]]:
    """`call` with each pattern of edge values written into its first tensor and one other."""
    leaves, spec = tree_flatten(call)
    if not (slots := _editable(op, dtype, leaves)):
        return
    if dtype == torch.float16 and SQUARING.search(op.name):
        edited = [leaf * 50 if slot == slots[0] else leaf for slot, leaf in enumerate(leaves)]
        yield "large", tree_unflatten(edited, spec)
    for label, (values, share) in _patterns(op, dtype).items():
        edited = list(leaves)
        for slot in {slots[0], rng.choice(slots)}:
            edited[slot] = _injected(leaves[slot], values, share, rng)
        yield label, tree_unflatten(edited, spec)


def _editable(op: OpInfo, dtype: torch.dtype, leaves: list[Any]) -> list[int]:
    slots = [slot for slot, leaf in enumerate(leaves) if getattr(leaf, "dtype", None) == dtype]
    if not dtype.is_floating_point and not VALUE_ARGUMENTS.search(op.name):
        slots = slots[:1]
    if "searchsorted" in op.name:  # the boundaries must stay sorted
        return [slot for slot in slots if slot == 1]
    return slots[:1] if FINITE_ARGUMENTS.search(op.name) else slots


def _patterns(op: OpInfo, dtype: torch.dtype) -> dict[str, tuple[list[float], float]]:
    """By label, the values to write and the share of the elements that get one."""
    if op.name == "bincount":  # the largest value is the length of the result
        return {"repeats": ([0, 1, 100], 0.5)}
    if not dtype.is_floating_point:
        return {"limits": (_limits(dtype), 0.5), "all limits": (_limits(dtype), 1.0)}
    found = {
        "nan": ([nan], 0.2),
        "inf": ([inf, -inf], 0.2),
        "masked": ([-inf], 0.6),
        "all -inf": ([-inf], 1.0),
        "mixed": ([nan, inf, -inf, 0.0, -0.0], 0.5),
    }
    if SELECTING.match(name_of(op)):
        found["limits"] = (_limits(dtype), 0.5)
    return found


def _limits(dtype: torch.dtype) -> list[float]:
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        return [info.max, info.min, info.max / 4, info.min / 4]
    info = torch.iinfo(dtype)
    near = [info.max, info.max - 1, info.min, info.min + 1, 2**24 + 1, 2**53 + 1, -(2**60) - 1]
    return [value for value in near if info.min <= value <= info.max]


def _injected(
    tensor: torch.Tensor, values: list[float], share: float, rng: random.Random
) -> torch.Tensor:
    flat = tensor.detach().clone().contiguous().flatten()
    where = rng.sample(range(len(flat)), math.ceil(len(flat) * share))
    flat[where] = torch.tensor([rng.choice(values) for _ in where], dtype=tensor.dtype)
    return flat.reshape(tensor.shape)


def _tamed(leaf: Any) -> Any:
    if not is_float_tensor(leaf):
        return leaf
    return torch.where(leaf.isfinite(), leaf.clamp(-16, 16), leaf)


def _column(dtype: torch.dtype) -> Column:
    subjects = defined_operators(lambda op: supports(op, dtype))
    if not dtype.is_floating_point:
        subjects.pop("masked.logsumexp", None)  # it casts -inf to an integer
    return Column(subjects, partial(value_trials, dtype))


COLUMNS = {
    **{name: _column(getattr(torch, name)) for name in DTYPES},
    "grad": Column(defined_operators(has_gradient), gradient_trials),
}
