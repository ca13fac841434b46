"""The host's time for a whole step under torch.compile, beside stock torch_xla's lazy step.

PJRT_DEVICE=CPU python benchmarks/compiled_step.py [--models llama transformer] [--layers 8]

The time is the processor's, in the threads that trace: the program's and autograd's. It includes
`sync()`, and leaves out the device's work and all waiting for it.
"""

import argparse
import os
import statistics
import threading
import time
from collections.abc import Callable

import torch
import transformers
from steps import VOCABULARY, Step, transformer, whole_step
from timing import FIXED, STOCK, executions, print_header, print_row
from torch import nn
from torch_xla.core import xla_model
from torch_xla.debug import metrics

import torch_bridge

# torch_xla counts these as ops, though they only hand on a buffer.
ADD_NO_NODE = {"xla::detach_copy", "xla::_to_copy", "xla::_to_cpu"}
UPDATES = {
    "AdamW": (torch.optim.AdamW, False),
    "AdamW, GradScaler": (torch.optim.AdamW, True),
    "SGD": (torch.optim.SGD, False),
}
Model = tuple[nn.Module, Callable[[], torch.Tensor]]


def llama(layers: int) -> Model:
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=layers, num_attention_heads=4)
    model, tokens = transformers.LlamaForCausalLM(config).to("xla"), torch.randint(256, (2, 32))
    tokens = tokens.to("xla")
    return model, lambda: model(tokens, labels=tokens, use_cache=False).loss


def encoder(_layers: int) -> Model:
    model, tokens = transformer(64), torch.randint(VOCABULARY, (2, 32)).to("xla")
    return model, lambda: nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())


def autograd_clock() -> int:
    """The clock of the thread in which the device's backward passes run."""
    clocks: list[int] = []
    x = torch.ones(2, device="xla", requires_grad=True)
    x.register_hook(lambda _: clocks.append(time.pthread_getcpuclockid(threading.get_ident())))
    x.sum().backward()
    return clocks[0]


def host_seconds(step: Step, clocks: set[int]) -> float:
    xla_model.wait_device_ops()
    start = sum(map(time.clock_gettime, clocks))
    step()
    return sum(map(time.clock_gettime, clocks)) - start


def ops_traced(step: Step) -> int:
    metrics.clear_counters()
    step()
    names = {name for name in metrics.counter_names() if name.startswith("xla::")}
    return sum(map(metrics.counter_value, names - ADD_NO_NODE))


def main() -> None:
    models = {"llama": llama, "transformer": encoder}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=models, default=["llama"])
    parser.add_argument("--layers", type=int, default=8, help="of the Llama")
    options = parser.parse_args()
    # The device's time is left out, so its code need not be quick.
    os.environ["XLA_FLAGS"] = f"{os.getenv('XLA_FLAGS', '')} --xla_backend_optimization_level=0"
    torch_bridge.enable()  # before the runtime starts, so that both sides get the same XLA flags
    clocks = {time.pthread_getcpuclockid(threading.get_ident()), autograd_clock()}
    columns = "Stock, lazy, ms", "Compiled, ms", "Ratio", "Ops traced, stock", "Compiled"
    print_header("A step with clipping and a schedule", *columns, "Executions")
    for name in options.models:
        with STOCK():
            lazy = models[name](options.layers)
        ours = models[name](options.layers)
        for update, how in UPDATES.items():
            sides = [
                (STOCK, whole_step(*lazy, *how, compiled=False)),
                (FIXED, whole_step(*ours, *how, compiled=True)),
            ]
            times: list[list[float]] = [[], []]
            traced = [0, 0]
            for _ in range(2):  # the sides take turns, and each turn starts untimed
                for index, (setting, step) in enumerate(sides):
                    with setting():
                        step()
                        times[index] += [host_seconds(step, clocks) for _ in range(7)]
                        traced[index] = ops_traced(step)
            stock, compiled = (1e3 * statistics.median(record[2:]) for record in times)
            cells = f"{stock:.1f}", f"{compiled:.1f}", f"{compiled / stock:.2f}"
            print_row([f"{name}, {update}", *cells, *traced, executions(sides[1][1])])


if __name__ == "__main__":
    main()
