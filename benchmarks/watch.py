"""What `watch_nonfinite` adds to a training step. Prints a Markdown table.

PJRT_DEVICE=CPU python benchmarks/watch.py
"""

import contextlib
import statistics
import time
from collections.abc import Callable

import torch
import torch_xla
from torch import nn
from torch_xla.debug import metrics

import torch_bridge

ROUNDS = 7
VOCABULARY = 1024


def training_step(width: int, batch: int, length: int) -> Callable[[], None]:
    """One AdamW step of a two-layer transformer, which returns when the device has finished."""
    torch.manual_seed(0)
    device = torch_xla.device()
    layers = (nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True) for _ in "12")
    model = nn.Sequential(nn.Embedding(VOCABULARY, width), *layers, nn.Linear(width, VOCABULARY))
    optimizer = torch.optim.AdamW(model.to(device).parameters(), capturable=True)
    tokens, targets = (torch.randint(VOCABULARY, (batch, length)).to(device) for _ in "12")

    def step() -> None:
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()
        loss.item()

    return step


def measure(step: Callable[[], None], *, watched: bool) -> tuple[float, int]:
    """The seconds and executions of a step. Each pays for entering the watch and for reading it."""
    executions, start = count("ExecuteTime"), time.perf_counter()
    with torch_bridge.watch_nonfinite() if watched else contextlib.nullcontext() as watch:
        step()
    assert watch is None or watch.first is None
    seconds = time.perf_counter() - start
    torch_xla.core.xla_model.wait_device_ops()
    return seconds, count("ExecuteTime") - executions


def count(metric: str) -> int:
    return (metrics.metric_data(metric) or [0])[0]


def main() -> None:
    torch_bridge.enable()
    print("| Width | Tokens | Step | Watched | Ratio | Executions | Watched executions |")
    print("| ---: | ---: | ---: | ---: | ---: | ---: | ---: |")
    for width, batch, length in [(256, 16, 128), (32, 2, 16)]:
        step = training_step(width, batch, length)
        step()  # the first step creates the optimizer's state, so it has a graph of its own
        # The two kinds take turns, so that a busy machine slows both. The first round compiles.
        rounds = [[measure(step, watched=w) for w in (False, True)] for _ in range(ROUNDS + 1)][1:]
        plain, watched = (statistics.median(r[kind][0] for r in rounds) for kind in (0, 1))
        executions = [max(r[kind][1] for r in rounds) for kind in (0, 1)]
        print(
            f"| {width} | {batch * length} | {plain * 1e3:.0f} ms | {watched * 1e3:.0f} ms "
            f"| {watched / plain:.2f} | {executions[0]} | {executions[1]} |"
        )


if __name__ == "__main__":
    main()
