"""What `watch_nonfinite` adds to a training step. Prints a Markdown table.

PJRT_DEVICE=CPU python benchmarks/watch.py
"""

from steps import Step, transformer_training
from timing import Side, executions, median_seconds, print_header, print_row

import torch_bridge


def watched(step: Step) -> Step:
    """Each step pays for entering the watch and for reading it."""

    def watched_step() -> object:
        with torch_bridge.watch_nonfinite() as watch:
            step()
        return watch.first

    return watched_step


def main() -> None:
    torch_bridge.enable()
    print_header("Width", "Tokens", "Step", "Watched", "Ratio", "Executions", "Watched executions")
    for width, batch, length in [(768, 16, 256), (256, 16, 128), (32, 2, 16)]:
        step = transformer_training(width, batch, length)
        step()  # the first step creates the optimizer's state, so it has a graph of its own
        steps = step, watched(step)
        plain, slower = median_seconds(*map(Side, steps), rounds=7, repeats=2)
        times = f"{plain * 1e3:.0f} ms", f"{slower * 1e3:.0f} ms", f"{slower / plain:.2f}"
        print_row([width, batch * length, *times, *map(executions, steps)])


if __name__ == "__main__":
    main()
