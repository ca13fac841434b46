"""Operands of two dtypes, 0-d tensors and Python numbers."""

import itertools
import math
import random
import re
from collections.abc import Iterator
from functools import partial

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..agreement import tolerance_of
from ..cells import Column, Trial
from ..opinfo import BinaryUfuncInfo, OpInfo
from ..placement import is_float_tensor
from .operators import COUNTING, SAMPLES, Call, defined_operators, results, samples, some

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
]
NUMBERS = [True, 2, -3, 300, 2**40 + 1, 0.1, -2.5, 1e5, math.inf, math.nan]
MANY_OPERANDS = re.compile(
    r"(cat|[hvd]?stack|column_stack|where|clamp|addc(mul|div)|block_diag|outer|kron|isin|equal"
    r"|allclose|dist|diff|searchsorted|bucketize|masked_fill|index_fill|fill|copy"
    r"|nn.functional.(l1|mse|huber|smooth_l1)_loss)$"
)


def trials(op: OpInfo, rng: random.Random) -> Iterator[Trial]:
    calls = _binary_calls if isinstance(op, BinaryUfuncInfo) else _recast_samples
    for left, right in some(list(itertools.permutations(DTYPES, 2)), 4 * SAMPLES, rng):
        for label, call in calls(op, left, right, rng):
            yield Trial(label, max(left, right, key=tolerance_of), partial(results, op, call))


def _binary_calls(
    op: OpInfo, left: torch.dtype, right: torch.dtype, rng: random.Random
) -> Iterator[tuple[str, Call]]:
    kind = rng.choice(["tensor", "0-d", "number", "number first"])
    x, y = _operand(left, (6,), rng), _operand(right, () if kind == "0-d" else (6,), rng)
    number = rng.choice(NUMBERS)
    if COUNTING.search(op.name):
        x, y = (t.abs() % 5 if t.dtype.is_signed else t for t in (x, y))
        number = rng.choice([2, 3, 0.5])
        if "shift" in op.name and torch.uint8 in (left, right):
            return
    args = {"number": (x, number), "number first": (number, x)}.get(kind, (x, y))
    label = f"{left} with {kind} {number if 'number' in kind else right}"
    yield label, Call(args, op.sample_kwargs("cpu", left, x)[0])


def _recast_samples(
    op: OpInfo, left: torch.dtype, right: torch.dtype, rng: random.Random
) -> Iterator[tuple[str, Call]]:
    """A float32 sample, with its first float tensor cast to `left` and the others to `right`."""
    for call in some(samples(op, torch.float32), 1, rng):
        if re.search("searchsorted|bucketize", op.name) and not left.is_signed & right.is_signed:
            continue  # absolute values would not be sorted
        leaves, spec = tree_flatten(call)
        dtypes = itertools.chain([left], itertools.repeat(right))
        for slot, leaf in enumerate(leaves):
            if is_float_tensor(leaf):
                dtype = next(dtypes)
                leaves[slot] = (leaf if dtype.is_signed else leaf.abs()).to(dtype)
        yield f"{left} with {right}", tree_unflatten(leaves, spec)


def _operand(dtype: torch.dtype, shape: tuple[int, ...], rng: random.Random) -> torch.Tensor:
    """Nonzero values, small enough for any operator; some that a narrower dtype cannot hold."""
    if dtype.is_floating_point:
        pool = [0.3, -1.7, 2.0, 5.25, 300.5]
    else:
        pool = [1, 2, 3, 5, *([-2] if dtype.is_signed else [])]
        pool += [300] if dtype.itemsize > 1 else []
    values = [rng.choice(pool) for _ in range(math.prod(shape))]
    return torch.tensor(values).to(dtype).reshape(shape)


COLUMN = Column(
    defined_operators(lambda op: isinstance(op, BinaryUfuncInfo) or MANY_OPERANDS.match(op.name)),
    trials,
)
