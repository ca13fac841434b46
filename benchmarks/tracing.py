"""The host's time for a training step, beside stock torch_xla. Prints Markdown tables.

PJRT_DEVICE=CPU python benchmarks/tracing.py [--tables tracing wiring compiling long]
"""

import argparse
import functools
import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch_xla
import transformers
from timing import FIXED, STOCK, print_header, print_row, seconds
from torch import nn

import torch_bridge
from torch_bridge._graph.markers import marked_step

Batch = dict[str, torch.Tensor]


def llama() -> tuple[nn.Module, Callable[[int], Batch]]:
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=8, num_attention_heads=4)

    def batch(length: int) -> Batch:
        return dict.fromkeys(["input_ids", "labels"], torch.randint(256, (2, length)))

    return transformers.LlamaForCausalLM(config), batch


def resnet50() -> tuple[nn.Module, Callable[[int], Batch]]:
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32, 64, 128])

    def batch(side: int) -> Batch:
        return {"pixel_values": torch.randn(2, 3, side, side), "labels": torch.tensor([0, 1])}

    return transformers.ResNetForImageClassification(config), batch


class Times(NamedTuple):
    """Seconds to trace the two passes, to trace the update, and to finish the step."""

    passes: float
    update: float
    finish: float

    @property
    def tracing(self) -> float:
        return self.passes + self.update


class Training:
    """A model and its optimizer, which take their steps under one setting."""

    def __init__(
        self,
        make: Callable,
        setting: Callable,
        dtype: torch.dtype = torch.float32,
        optimizer: Callable = torch.optim.AdamW,
    ) -> None:
        self.setting = setting
        with setting():
            model, self.batch = make()
            self.model = model.to(torch_xla.device(), dtype).train()
            self.optimizer = optimizer(self.model.parameters())

    def step(self, size: int = 32, before_sync: Callable[[], object] = lambda: None) -> Times:
        with self.setting():
            batch = {name: x.to(torch_xla.device()) for name, x in self.batch(size).items()}
            passes = seconds(lambda: self.model(**batch).loss.backward())
            update = seconds(self._update)
            before_sync()
            return Times(passes, update, seconds(self._finish))

    def turn(self) -> list[Times]:
        """Three steps, after one that pays for the change of setting."""
        with self.setting():
            return [self.step() for _ in range(4)][1:]

    def _update(self) -> None:
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _finish(self) -> None:
        torch_xla.sync()
        next(self.model.parameters()).cpu()


MODELS = {
    "Llama, float32": (llama, torch.float32),
    "Llama, bfloat16": (llama, torch.bfloat16),
    "ResNet-50, float32": (resnet50, torch.float32),
}
SETUPS = {
    f"{name}, {optimizer.__name__}": (*model, optimizer)
    for name, model in MODELS.items()
    for optimizer in (torch.optim.AdamW, torch.optim.SGD, torch.optim.RMSprop)
}


def tracing() -> None:
    print_header(
        "Tracing",
        *(
            f"{part}, {unit}"
            for part in ("Passes", "Step")
            for unit in ("stock, ms", "ours / stock")
        ),
    )
    for name, (make, *options) in SETUPS.items():
        sides = [Training(make, setting, *options) for setting in (STOCK, FIXED)]
        turns = [[side.turn() for side in sides] for _ in range(8)][1:]
        cells = []
        for part in "passes", "tracing":
            stock, ours = (
                statistics.median(getattr(times, part) for turn in side for times in turn)
                for side in zip(*turns, strict=True)
            )
            cells += [f"{1e3 * stock:.0f}", f"{ours / stock:.2f}"]
        print_row([name, *cells])


def wiring() -> None:
    """What `sync()` does first with the fixes on: it reads the graph's edges, and adds a marker."""
    print_header("Telling graphs apart", "Tracing, ms", "Marking, ms", "Share")
    marking: list[float] = []

    def mark() -> None:
        with marked_step(torch_xla.device()) as markers:
            assert markers

    for name, (make, *options) in SETUPS.items():
        if name.startswith("Llama") and name.endswith("AdamW"):
            side = Training(make, FIXED, *options)
            steps = [
                side.step(before_sync=lambda: marking.append(seconds(mark))) for _ in range(24)
            ]
            traced = statistics.median(times.tracing for times in steps[3:])
            marked = statistics.median(marking[-21:])
            print_row(
                [name, f"{1e3 * traced:.0f}", f"{1e3 * marked:.1f}", f"{marked / traced:.1%}"]
            )


def compiling() -> None:
    print_header("A step at a new length", "Stock, s", "Ours, s", "Ratio")
    sides = Training(llama, STOCK), Training(llama, FIXED)
    rounds = [[sum(side.step(size)) for side in sides] for size in (32, *range(32, 40))][2:]
    stock, ours = (statistics.median(times) for times in zip(*rounds, strict=True))
    print_row(["llama", f"{stock:.1f}", f"{ours:.1f}", f"{ours / stock:.2f}"])


def long() -> None:
    """Each figure is the median of the 100 steps up to the one named."""
    print_header("A new learning rate at each step", "Step 200, ms", "Step 2,000, ms")
    for name, setting in ("Stock", STOCK), ("Ours", FIXED):
        with setting():
            model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1)).to("xla")
            optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(4, 8).to("xla")
            step = functools.partial(_scheduled_step, model, optimizer, x)
            times = [1e3 * seconds(step) for _ in range(2000)]
        print_row([name, *(f"{statistics.median(times[n - 100 : n]):.2f}" for n in (200, 2000))])


def _scheduled_step(model: nn.Module, optimizer: torch.optim.Optimizer, x: torch.Tensor) -> None:
    optimizer.param_groups[0]["lr"] *= 0.999
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    torch_xla.sync()
    loss.item()


def main() -> None:
    tables = {table.__name__: table for table in (tracing, wiring, compiling, long)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    options = parser.parse_args()
    torch_bridge.enable()  # before the runtime starts, so that both sides get the same XLA flags
    for name in options.tables:
        tables[name]()


if __name__ == "__main__":
    main()
