"""The ways of calling an operator that the sweep leaves out."""

import random
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from ..cells import Column, Trial
from ..opinfo import OpInfo
from ..placement import Place, in_float64, is_float_tensor, placed, tensors_in, unmoved
from ..refusals import refusable
from . import mixed_dtypes, nn_modules
from .derivatives import differentiate
from .operators import (
    SAMPLES,
    VALUES_ONLY,
    Call,
    defined_operators,
    has_gradient,
    name_of,
    operators,
    results,
    samples,
    some,
    supports,
    takes_float32,
)

# Unique results only: no eigenvectors, singular vectors or pivots.
LINALG = re.compile(
    r"fft\.|i?stft|(linalg\.)?(cholesky|matrix_exp|logdet|triangular_solve|pinverse)"
    r"|linalg\.(det|slogdet|inv|solve|eigvalsh|svdvals|pinv$|(matrix_)?norm|matrix_(power|rank)"
    r"|multi_dot|cond|tensor|lu_solve|householder)"
)
# Errors about values, storage and types, which the device is not expected to raise.
NOT_ABOUT_SHAPES = re.compile("memory|overlap|out of (bounds|range)|zero|device|type")
DIMENSION_OUT_OF_RANGE = "ion out"
RAISED = "an exception"


def small(op: OpInfo, rng: random.Random) -> Iterator[Trial]:
    """Empty tensors, 0-d tensors and single elements."""
    calls = samples(op, torch.float32, 0, 2)
    empty = [call for call in calls if not tensors_in(call)[0].numel()]
    others = [call for call in calls if tensors_in(call)[0].numel()]
    for label, group in (("empty", empty), ("0-d or single", others)):
        for call in some(group, SAMPLES, rng):
            yield Trial(label, torch.float32, partial(results, op, call))


def inplace(op: OpInfo, rng: random.Random) -> Iterator[Trial]:
    """The in-place form on a strided view, whose base must change too; and `out=`."""
    dtypes = [d for d in (torch.float32, torch.bfloat16, torch.int32) if supports(op, d)]
    for dtype in dtypes:
        for call in some(samples(op, dtype), 1, rng):
            if op.inplace_variant and torch.is_tensor(call.args[0]):
                run = partial(_through_view, op, call)
                yield Trial(f"in place, {dtype}", dtype, run, _truer_places(dtype))
            if op.supports_out and dtype == dtypes[0] and op.name != "equal":  # it gives a bool
                yield Trial(f"out=, {dtype}", dtype, partial(_into_out, op, call))


def _through_view(op: OpInfo, call: Call, place: Place) -> torch.Tensor:
    (x, *args), kwargs = placed(call, place)
    base = torch.stack([x, x], -1)
    refusable(op.inplace_variant, base[..., 1], *args, **kwargs)
    return base


def _into_out(op: OpInfo, call: Call, place: Place) -> list[torch.Tensor]:
    blank = tree_map(lambda result: place(torch.zeros_like(result)), op(*call.args, **call.kwargs))
    args, kwargs = placed(call, place)
    op(*args, **kwargs, out=blank if torch.is_tensor(blank) else tuple(blank))
    return tree_leaves(blank)[: 1 if op.name in VALUES_ONLY else None]


def _truer_places(dtype: torch.dtype) -> tuple[Place, ...]:
    """Being closer to the truth than the CPU's 16-bit arithmetic is no fault."""
    return (in_float64,) if dtype == torch.bfloat16 else ()


def gradients(op: OpInfo, rng: random.Random) -> Iterator[Trial]:
    """Gradients of every float argument under uneven weights; of second order; in bfloat16."""
    kinds = [("all arguments", torch.float32, 2), ("second order", torch.float32, 1)]
    if torch.bfloat16 in op.supported_backward_dtypes("cpu"):
        kinds.append(("bfloat16", torch.bfloat16, 1))
    for label, dtype, count in kinds:
        for call in some(samples(op, dtype), count, rng):
            run = partial(_all_gradients, op, call, twice=label == "second order")
            yield Trial(label, dtype, run, _truer_places(dtype), sums=True)


def _all_gradients(op: OpInfo, call: Call, place: Place, *, twice: bool) -> list[torch.Tensor]:
    args, kwargs = placed(call, place)
    if op.name == "tensor_split":  # its indices have to live on the CPU
        args = (args[0], *call.args[1:])
    floats = list(filter(is_float_tensor, tree_leaves(args)))
    if re.search("(batch|instance)_norm", op.name):  # running statistics have no gradient
        floats = floats[:1]
    inputs = [tensor.requires_grad_() for tensor in floats]
    found = differentiate(op(*args, **kwargs), inputs, place, create_graph=twice)
    return differentiate(found, inputs, place) if twice else found


def plain(
    dtype: torch.dtype, op: OpInfo, rng: random.Random, *, sums: bool = False
) -> Iterator[Trial]:
    """Samples as they come."""
    for call in some(samples(op, dtype), SAMPLES - 1, rng):
        yield Trial("plain", torch.float32, partial(results, op, call), sums=sums)


def errors(op: OpInfo, rng: random.Random) -> Iterator[Trial]:
    """Arguments that the CPU rejects for their shapes or options. Any exception will do."""
    for error in some(list(op.error_inputs("cpu")), 3 * SAMPLES, rng):
        message = str(error.error_regex)
        if NOT_ABOUT_SHAPES.search(message) and DIMENSION_OUT_OF_RANGE not in message:
            continue
        run = partial(_outcome, op, Call.of(error.sample_input))
        if run(unmoved) == RAISED:
            yield Trial(message[:60], torch.float32, run)


def _outcome(op: OpInfo, call: Call, place: Place) -> Any:
    args, kwargs = placed(call, place)
    try:
        for result in tensors_in(op(*args, **kwargs)):
            result.cpu()
    except Exception:
        return RAISED
    return "a result"


def _plain_column(dtype: torch.dtype) -> Column:
    return Column(defined_operators(lambda op: supports(op, dtype)), partial(plain, dtype))


COLUMNS = {
    "mixed": mixed_dtypes.COLUMN,
    "small": Column(defined_operators(takes_float32), small),
    "inplace": Column(defined_operators(takes_float32), inplace),
    "gradients": Column(defined_operators(has_gradient), gradients),
    "bool": _plain_column(torch.bool),
    "complex64": _plain_column(torch.complex64),
    "linalg": Column(
        operators(lambda op: LINALG.match(name_of(op)) and takes_float32(op)),
        partial(plain, torch.float32, sums=True),
    ),
    "errors": Column(
        defined_operators(lambda op: takes_float32(op) and op.error_inputs_func), errors
    ),
    "modules": nn_modules.COLUMN,
}
