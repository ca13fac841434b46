"""The host's time for a training step, beside stock torch_xla. Prints Markdown tables.

PJRT_DEVICE=CPU python benchmarks/tracing.py [--tables tracing compiling long]
"""

import argparse
import functools
import statistics
from collections.abc import Callable

import torch
import torch_xla
import transformers
from timing import FIXED, STOCK, print_header, print_row, seconds
from torch import nn

import torch_bridge

Batch = dict[str, torch.Tensor]


def llama() -> tuple[nn.Module, Callable[[int], Batch]]:
    config = transformers.LlamaConfig(256, 64, 128, num_hidden_layers=8, num_attention_heads=4)

    def batch(length: int) -> Batch:
        return dict.fromkeys(["input_ids", "labels"], torch.randint(256, (2, length)))

    return transformers.LlamaForCausalLM(config), batch


def resnet50() -> tuple[nn.Module, Callable[[int], Batch]]:
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32, 64, 128])

    def batch(side: int) -> Batch:
        return {"pixel_values": torch.randn(2, 3, side, side), "labels": torch.tensor([0, 1])}

    return transformers.ResNetForImageClassification(config), batch


class Training:
    """A model and its optimizer, which take their steps under one setting."""

    def __init__(self, make: Callable, setting: Callable, **options: bool) -> None:
        self.setting = setting
        with setting():
            model, self.batch = make()
            self.model = model.to(torch_xla.device()).train()
            self.optimizer = torch.optim.AdamW(self.model.parameters(), **options)

    def step(self, size: int = 32) -> tuple[float, float]:
        """The seconds to trace a step, and then to compile it if it is new, and run it."""
        with self.setting():
            batch = {name: x.to(torch_xla.device()) for name, x in self.batch(size).items()}
            return seconds(lambda: self._trace(batch)), seconds(self._finish)

    def _trace(self, batch: Batch) -> None:
        self.model(**batch).loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _finish(self) -> None:
        torch_xla.sync()
        next(self.model.parameters()).cpu()


def tracing() -> None:
    print_header("Tracing a step", "Stock, ms", "Ours, ms", "Ratio", "`fused=True`, ms", "Ratio")
    for make in llama, resnet50:
        sides = Training(make, STOCK), Training(make, FIXED), Training(make, FIXED, fused=True)
        rounds = [[side.step()[0] for side in sides] for _ in range(24)][3:]
        stock, *ours = (1e3 * statistics.median(times) for times in zip(*rounds, strict=True))
        cells = [cell for time in ours for cell in (f"{time:.1f}", f"{time / stock:.2f}")]
        print_row([make.__name__, f"{stock:.1f}", *cells])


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
    tables = {table.__name__: table for table in (tracing, compiling, long)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    options = parser.parse_args()
    torch_bridge.enable()  # before the runtime starts, so that both sides get the same XLA flags
    for name in options.tables:
        tables[name]()


if __name__ == "__main__":
    main()
