"""What the checks of indices and labels add to a Llama's training step. Prints a Markdown table.

PJRT_DEVICE=CPU python benchmarks/value_checks.py [--rounds 30]

"Running" is from `sync()` until the loss is on the host. It holds the compiled step, and the
host's work of choosing the checks and reading their results.
"""

import argparse
import functools
import statistics

import torch
import torch_xla
import transformers
from timing import count, print_header, print_row, seconds

import torch_bridge

VOCABULARY = 2048
SETTINGS = functools.partial(torch_bridge.enabled, skip="value_checks"), torch_bridge.enabled


class Training:
    """Both sides train the one model, so that they run on the same buffers."""

    def __init__(self) -> None:
        torch.manual_seed(0)
        sizes = {"vocab_size": VOCABULARY, "hidden_size": 256, "intermediate_size": 688}
        config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=4)
        self.model = transformers.LlamaForCausalLM(config).to(torch_xla.device())
        self.optimizer = torch.optim.AdamW(self.model.parameters())

    def step(self) -> tuple[float, float, int]:
        """The seconds to trace a step and to run it, and its executions."""
        self.tokens = torch.randint(VOCABULARY, (4, 128)).to(torch_xla.device())
        before = count("ExecuteTime")
        times = seconds(self._trace), seconds(self._run)
        torch_xla.core.xla_model.wait_device_ops()
        return *times, count("ExecuteTime") - before

    def _trace(self) -> None:
        loss = self.model(self.tokens, labels=self.tokens).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.loss = loss.detach()

    def _run(self) -> None:
        torch_xla.sync()
        self.loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=30)
    rounds = parser.parse_args().rounds
    torch_bridge.enable()
    training = Training()
    training.step()  # the first step creates the optimizer's state, so it has a graph of its own
    without, checked = samples = [], []
    for number in range(1 + rounds):
        for side in (0, 1) if number % 2 else (1, 0):
            with SETTINGS[side]():
                samples[side].append(training.step())
    del without[0], checked[0]  # these compiled

    print_header("A Llama's step", "Without", "With the checks", "Ratio", "Its quartiles")
    for index, name in enumerate(["Tracing, ms", "Running, ms"]):
        medians = (f"{1e3 * statistics.median(s[index] for s in side):.1f}" for side in samples)
        ratios = [ours[index] / theirs[index] for theirs, ours in zip(*samples, strict=True)]
        low, middle, high = statistics.quantiles(ratios)
        print_row([name, *medians, f"{middle:.3f}", f"{low:.3f} to {high:.3f}"])
    print_row(["Executions", *(max(s[2] for s in side) for side in samples), "", ""])


if __name__ == "__main__":
    main()
