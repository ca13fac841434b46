"""The fixes beside stock torch_xla and JAX. Prints Markdown tables.

PJRT_DEVICE=CPU python benchmarks/speed.py [--tables ops tracing steps scaling] [--ops REGEX]

For steady figures, first set the MALLOC_ variables that docs/performance.md gives.
"""

import argparse
import collections
import contextlib
import functools
import re
import statistics
import warnings
from collections.abc import Callable, Iterator

import jax
import numpy as np
import steps
import torch
import torch_xla
from op_cases import ELEMENTWISE, NEG, OTHERS, SCANS_AND_SORTS, Case
from timing import (
    FIXED,
    STOCK,
    Side,
    count,
    executions,
    median_seconds,
    print_header,
    print_row,
    seconds,
)
from torch.utils._pytree import tree_leaves
from torch_xla.debug import metrics

import torch_bridge
import xla_ops
from torch_bridge._graph.splice import Operand, Splice

SHAPE = (2048, 2048)
TRACED_CALLS = 200


def operands(case: Case, shape: tuple[int, int]) -> list[torch.Tensor]:
    scale = 1 if case.dtype.is_floating_point else 1000
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(shape, generator=generator) * scale).to(case.dtype) for _ in "xy"]


def through_torch(case: Case, shape: tuple[int, int] = SHAPE) -> Callable[[], object]:
    inputs = [x.to(torch_xla.device()) for x in operands(case, shape)]

    def call() -> object:
        results = tree_leaves(case.in_torch(*inputs))
        torch_xla.sync()
        return [result.cpu() for result in results]

    return call


def through_jax(case: Case) -> Callable[[], object]:
    dtype = str(case.dtype).removeprefix("torch.")
    inputs = [jax.numpy.asarray(x.float().numpy(), dtype) for x in operands(case, SHAPE)]
    compiled = jax.jit(case.in_jax)
    return lambda: jax.tree.map(np.array, compiled(*inputs))


def stock_uses_host(call: Callable[[], object]) -> bool:
    metrics.clear_counters()
    with STOCK():
        call()
    return bool(metrics.executed_fallback_ops())


def label(case: Case) -> str:
    dtype = "" if case.dtype == torch.float32 else str(case.dtype).replace("torch.", ", ")
    return case.name + dtype


def ops_table(cases: list[Case]) -> None:
    print_header("Op", "Ours, ms", "Stock, ms", "JAX, ms", "Ours / stock", "Ours / `neg`")
    neg, ratios = Side(through_torch(NEG)), collections.defaultdict(list)
    for case in cases:
        call = through_torch(case)
        on_host = stock_uses_host(call)
        sides = [neg, Side(call, FIXED), Side(call, STOCK)]
        sides += [Side(through_jax(case))] if case.in_jax else []
        rounds, repeats = (3, 3) if case in SCANS_AND_SORTS else (7, 7)
        limit, ours, stock, *in_jax = median_seconds(*sides, rounds=rounds, repeats=repeats)
        ratios[on_host].append(ours / stock)
        print_row(
            [
                label(case),
                f"{ours * 1e3:.1f}",
                f"{stock * 1e3:.1f}{' (host)' * on_host}",
                f"{in_jax[0] * 1e3:.1f}" if in_jax else "",
                f"{ours / stock:.2f}",
                f"{ours / limit:.2f}" if case in ELEMENTWISE else "",
            ]
        )
    for on_host, group in ratios.items():
        place, mean = "host" if on_host else "device", statistics.geometric_mean(group)
        slower, median = sum(ratio > 1 for ratio in group), statistics.median(group)
        print(f"\nOf the {len(group)} that stock runs on the {place}, {slower} are slower.")
        print(f"The median ratio is {median:.2f}, and the geometric mean {mean:.2f}.")


def tracing_table(cases: list[Case]) -> None:
    print_header("Op", "First call, ms", "Cached, µs", "Stock, µs", "Ours / stock")
    for case in cases:
        inputs = [x.to(torch_xla.device()) for x in operands(case, (256, 256))]
        call = functools.partial(case.in_torch, *inputs)
        if stock_uses_host(call):
            continue
        with FIXED():
            first = seconds(call)
        sides = Side(call, FIXED), Side(call, STOCK)
        ours, stock = median_seconds(*sides, repeats=TRACED_CALLS)
        times = f"{first * 1e3:.0f}", f"{ours * 1e6:.0f}", f"{stock * 1e6:.0f}"
        print_row([label(case), *times, f"{ours / stock:.2f}"])
    print_tracing_profile()


def print_tracing_profile() -> None:
    """Where the time of tracing goes: `relu` with less and less of our code in the way."""
    x = torch.zeros(256, 256).to(torch_xla.device())
    splice = Splice("relu", xla_ops.relu, [Operand.of_tensor(x)]).call

    @contextlib.contextmanager
    def bare_kernel() -> Iterator[None]:
        with STOCK(), torch.library._scoped_library("aten", "IMPL") as library:
            library.impl("relu", lambda x: splice([x])[0], "XLA", allow_override=True)
            yield

    sides = {
        "Our kernel": Side(x.relu, FIXED),
        "A Python kernel that only calls torch_xla": Side(x.relu, bare_kernel),
        "That call of torch_xla alone": Side(functools.partial(splice, [x])),
        "Stock": Side(x.relu, STOCK),
    }
    times = median_seconds(*sides.values(), rounds=15, repeats=TRACED_CALLS)
    print_header("Tracing `relu`", "µs", "Beside stock")
    for name, time in zip(sides, times, strict=True):
        print_row([name, f"{time * 1e6:.1f}", f"{time / times[-1]:.2f}"])


def steps_table(_: list[Case]) -> None:
    columns = "Ours, ms", "Stock, ms", "Ours / stock", "Compiles, stock", "Executions, stock"
    print_header("Step", *columns)
    for make in steps.transformer_training, steps.distilgpt2_forward, steps.masked_pooling:
        sides, compiles, runs = [], [], []
        for setting in FIXED, STOCK:
            with setting():
                step, before = make(), count("CompileTime")
                for _ in range(3):
                    step()
                compiles.append(count("CompileTime") - before)
                runs.append(executions(step))
            sides.append(Side(step, setting))
        ours, stock = median_seconds(*sides, rounds=15)
        times = f"{ours * 1e3:.1f}", f"{stock * 1e3:.1f}", f"{ours / stock:.2f}"
        counts = (f"{mine}, {theirs}" for mine, theirs in (compiles, runs))
        print_row([make.__name__.replace("_", " "), *times, *counts])


def scaling_table(cases: list[Case]) -> None:
    print_header("Op", "512 x 1,024, ms", "Ten times the rows", "Ten times the columns")
    for case in cases:
        shapes = (512, 1024), (5120, 1024), (512, 10240)
        with FIXED():
            base, *larger = median_seconds(
                *(Side(through_torch(case, s)) for s in shapes), rounds=5
            )
        print_row([label(case), f"{base * 1e3:.1f}", *(f"{t / base:.1f}" for t in larger)])


def main() -> None:
    tables = {
        "ops": ops_table,
        "tracing": tracing_table,
        "steps": steps_table,
        "scaling": scaling_table,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--ops", default=".*", help="a regular expression for whole op names")
    options = parser.parse_args()
    cases = [c for c in ELEMENTWISE + OTHERS + SCANS_AND_SORTS if re.fullmatch(options.ops, c.name)]
    jax.config.update("jax_platforms", "cpu")  # JAX must not contend with torch_xla for a chip
    warnings.filterwarnings("ignore", "index_reduce")
    torch_bridge.enable()  # before the runtime starts, so that both sides get the same XLA flags
    for name in options.tables:
        tables[name](cases)


if __name__ == "__main__":
    main()
