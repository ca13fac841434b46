"""Random programs of views, writes, gradients, reads and syncs. A cell is one program.

Its numbers are small multiples of a half, which every dtype holds, so results must be equal.
"""

import copy
import random
import re
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from ..cells import Column, Trial
from ..placement import Place, device_of
from . import statements
from .statements import KINDS, SYNC, Kind

COUNT = 2000
SHAPES = [(4,), (2, 2), (2, 3), (3, 3), (4, 4), (2, 3, 2)]
LARGEST = 64
ATTEMPTS = 8
NAME = re.compile(r"x\d+")


class Run:
    """The variables of a program, after the lines that it has been given."""

    def __init__(self, device: torch.device, lines: list[str]) -> None:
        self.scope: dict[str, Any] = {"read": []}
        self._globals = {"torch": torch, "copy": copy, "device": device}
        self._globals["sync"] = partial(_sync, device)
        for line in lines:
            self.execute(line)

    def execute(self, line: str) -> None:
        exec(line, self._globals, self.scope)

    def live(self) -> dict[str, torch.Tensor]:
        return {name: x for name, x in self.scope.items() if NAME.fullmatch(name)}

    def tensors(self) -> dict[str, torch.Tensor]:
        gradients = {f"{n}.grad": x.grad for n, x in self.live().items() if x.is_leaf}
        read = {f"read[{i}]": x for i, x in enumerate(self.scope["read"])}
        return read | self.live() | {name: x for name, x in gradients.items() if x is not None}


def _sync(device: torch.device) -> None:
    if device.type == "xla":
        import torch_xla  # late, because it reads the environment that the runner sets

        torch_xla.sync()


class Draft:
    """A program that grows by the statements to which the CPU gives one answer."""

    def __init__(self, lines: list[str]) -> None:
        self.lines = lines
        self.run = Run(torch.device("cpu"), lines)

    def add(self, kind: Kind, template: str, fields: dict[str, Any]) -> bool:
        line = template.format(new=f"x{len(self.lines)}", **fields)
        if kind.writes and self._races(template, fields):
            return False
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "An output with one or more elements was resized")
                self.run.execute(line)
            is_sound = self.run.live() and all(map(_is_exact, self.run.tensors().values()))
        except (RuntimeError, IndexError, TypeError, ValueError, AttributeError, UserWarning):
            is_sound = False
        if is_sound:
            self.lines.append(line)
        else:  # it may have written before it raised
            self.run = Run(torch.device("cpu"), self.lines)
        return bool(is_sound)

    def _races(self, template: str, fields: dict[str, Any]) -> bool:
        """Whether the order of the elements could decide what the statement writes."""
        live = self.run.live()
        target, sources = (
            live[fields["a"]],
            [live[fields[k]] for k in "bc" if f"{{{k}}}" in template],
        )
        memory = target.untyped_storage()
        places = torch.arange(memory.nbytes()).as_strided(target.shape, target.stride())
        shared = any(x.untyped_storage().data_ptr() == memory.data_ptr() for x in sources)
        return shared or len(places.unique()) < target.numel()


def _is_exact(x: torch.Tensor) -> bool:
    if not x.is_floating_point():
        return True
    x = x.detach().double()
    return bool((x.abs().le(LARGEST) & (2 * x).frac().eq(0)).all())


def _inputs(rng: random.Random) -> Iterator[str]:
    """Most have one shape and dtype, so that they can meet."""
    usual = rng.choice(SHAPES), statements.any_dtype(rng)
    for number in range(rng.randint(2, 3)):
        other = rng.choice([*SHAPES, ()]), statements.any_dtype(rng)
        shape, dtype = usual if rng.random() < 2 / 3 else other
        values = [rng.randint(-3, 3) for _ in range(torch.Size(shape).numel())]
        nested = torch.tensor(values).view(shape).tolist()
        suffix = ".requires_grad_()" if "float" in dtype and rng.random() < 0.25 else ""
        yield f"x{number} = torch.tensor({nested}, dtype={dtype}).to(device){suffix}"


def program(rng: random.Random) -> list[str]:
    draft, length = Draft(list(_inputs(rng))), rng.randint(6, 15)
    while len(draft.lines) < length:
        [kind] = rng.choices(KINDS, [kind.weight for kind in KINDS])
        for _ in range(ATTEMPTS):
            template, options = rng.choice(kind.templates), statements.options(rng)
            if draft.add(kind, template, options | statements.operands(rng, [*draft.run.live()])):
                # The same step on other operands tempts torch_xla to reuse a compiled graph.
                for _ in range(2 if rng.random() < 0.06 else 0):
                    draft.lines.append(SYNC)
                    others = statements.operands(rng, [*draft.run.live()])
                    draft.add(kind, template, options | others)
                break
    return draft.lines


def outcome(lines: list[str], place: Place) -> list[str]:
    """Every tensor as text, which the judge compares with no tolerance. Zeros lose their sign."""
    run = Run(device_of(place), [])
    try:
        for line in lines:
            run.execute(line)
        found = {name: x.detach().cpu() for name, x in run.tensors().items()}
    finally:
        run.scope.clear()  # or an error's traceback would leave them to the next program's sync
    unsigned = {name: x + 0.0 if x.is_floating_point() else x for name, x in found.items()}
    return [f"{name}: {x.dtype}{list(x.shape)} {x.tolist()}" for name, x in unsigned.items()]


def trials(_number: int, rng: random.Random) -> Iterator[Trial]:
    yield Trial("program", torch.float32, partial(outcome, program(rng)))


COLUMNS = {"program": Column({str(number): number for number in range(COUNT)}, trials)}
