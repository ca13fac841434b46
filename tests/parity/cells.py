"""What a check is made of: columns, their cells, and the trials of a cell."""

import dataclasses
import functools
import random
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from .agreement import TOLERANCE, Tolerances
from .placement import Place


class Trial(NamedTuple):
    """One computation, to be run on the CPU and on the device.

    Attributes:
        label: The kind of input. A cell keeps its first fault of each kind.
        dtype: Sets the tolerance.
        run: Computes the result, given where to place the tensors.
        other_places: Further ways to ask the CPU, whose answers are right too.
        sums: Whether the margin grows with the largest result, as the error of a sum does.
        suffices: Whether this trial alone makes its cell count as tried.
        tolerances: How close floats must be, for each dtype.
    """

    label: str
    dtype: torch.dtype
    run: functools.partial
    other_places: tuple[Place, ...] = ()
    sums: bool = False
    suffices: bool = True
    tolerances: Tolerances = TOLERANCE


class Column(NamedTuple):
    """One way of calling things: the subjects by name, and how to draw the trials of one."""

    subjects: Mapping[str, Any]
    draw: Callable[[Any, random.Random], Iterator[Trial]]


@dataclasses.dataclass(frozen=True)
class Cell:
    """One operator, module or model in one column."""

    check: str
    op: str
    column: str
    draw: Callable[[random.Random], Iterator[Trial]]

    def trials(self, seed: int) -> Iterator[Trial]:
        """The same trials for the same seed, whichever cells ran before."""
        key = f"{seed} {self.op} {self.column}"
        random.seed(key)  # OpInfo draws some margins and epsilons from the global generator
        rng = random.Random(zlib.crc32(key.encode()))
        torch.manual_seed(rng.getrandbits(31))
        yield from self.draw(rng)
