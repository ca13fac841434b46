"""`x[index]`, `x[index] = value` and their gradients, for indices of one or two kinds."""

import math
import random
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from ..cells import Column, Trial
from ..placement import Place, placed
from .derivatives import differentiate
from .operators import SAMPLES

ACTIONS = ("read", "fill", "update")
KINDS = [
    *((kind,) for kind in ("slices", "integers", "masks", "lists", "tensors")),
    *(("slices", kind) for kind in ("integers", "masks", "tensors")),
    *((kind, "tensors") for kind in ("integers", "masks")),
]


class Access(NamedTuple):
    action: str
    kinds: tuple[str, ...]


def trials(access: Access, rng: random.Random) -> Iterator[Trial]:
    for _ in range(8 * SAMPLES):
        shape = [rng.randint(2, 4) for _ in range(3)]
        indexed = shape[: rng.randint(1, 3)]
        index = [_index(rng.choice(access.kinds), size, rng) for size in indexed]
        if rng.random() < 0.3:
            index.insert(rng.randint(0, len(index)), None)
        run = partial(_accessed, access.action, shape, tuple(index))
        yield Trial(access.action, torch.float32, run)


def _index(kind: str, size: int, rng: random.Random) -> Any:
    if kind == "slices":
        bounds = [None, *range(-size - 3, size + 4)]
        return slice(rng.choice(bounds), rng.choice(bounds), rng.choice([None, 1, 2, 3]))
    if kind == "integers":
        return rng.randrange(-size, size)
    if kind == "masks":
        return torch.tensor([i in (0, size - 1) for i in range(size)])
    two = [i - size * rng.randint(0, 1) for i in rng.sample(range(size), 2)]
    if kind == "lists":
        return two
    return torch.tensor(two, dtype=rng.choice([torch.int32, torch.int64]))


def _accessed(action: str, shape: list[int], index: tuple, place: Place) -> Any:
    source = place(torch.arange(float(math.prod(shape))).reshape(shape))
    x, at = source.requires_grad_() * 1, placed(index, place)
    if action == "read":
        x = x[at]
    elif action == "fill":
        x[at] = -1.0
    else:
        x[at] *= 2
    return x, differentiate(x, [source], place)


COLUMN = Column(
    {".".join([action, *kinds]): Access(action, kinds) for action in ACTIONS for kinds in KINDS},
    trials,
)
