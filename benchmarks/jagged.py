"""Jagged `amax` through torch_xla beside the CPU's NestedTensor. Prints two Markdown tables.

PJRT_DEVICE=CPU python benchmarks/jagged.py
"""

from collections.abc import Callable

import jax
import torch
import torch_xla
from timing import Side, median_seconds

import torch_bridge
import xla_ops

WIDTH = 32
EVEN = [64] * 4096
SKEWED = [16] * 4095 + [4096]


def amax_on(device: torch.device | str, lengths: list[int]) -> Callable[[], torch.Tensor]:
    """A call that reduces rows which are already on `device`, and reads the result back."""
    values = torch.randn(sum(lengths), WIDTH, generator=torch.Generator().manual_seed(0))
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    # Without `max_seqlen` the CPU pads every row to the total length.
    rows = torch.nested.nested_tensor_from_jagged(
        values.to(device), offsets.to(device), min_seqlen=min(lengths), max_seqlen=max(lengths)
    )
    torch_xla.sync()
    return lambda: rows.amax(1).cpu()


def milliseconds(*calls: Callable[[], object]) -> list[float]:
    return [t * 1e3 for t in median_seconds(*map(Side, calls), rounds=11, repeats=1)]


def megabytes(lengths: list[int]) -> float:
    """What XLA allocates for the reduction: its operands, temporaries and result."""
    with jax.enable_x64():
        values = jax.ShapeDtypeStruct((sum(lengths), WIDTH), "float32")
        offsets = jax.ShapeDtypeStruct((len(lengths) + 1,), "int64")
        used = jax.jit(xla_ops.jagged_amax).lower(values, offsets).compile().memory_analysis()
    return (used.argument_size_in_bytes + used.temp_size_in_bytes + used.output_size_in_bytes) / 1e6


def print_speed(device: torch.device) -> None:
    print("| Rows | CPU NestedTensor | torch_xla | Speed-up |\n| --- | ---: | ---: | ---: |")
    for name, lengths in [("4,096 of 64", EVEN), ("4,095 of 16, one of 4,096", SKEWED)]:
        on_cpu, on_xla = amax_on("cpu", lengths), amax_on(device, lengths)
        torch.testing.assert_close(on_xla(), on_cpu(), rtol=0, atol=0)
        theirs, ours = milliseconds(on_cpu, on_xla)
        print(f"| {name} | {theirs:.1f} ms | {ours:.1f} ms | {theirs / ours:.1f}x |")


def print_scaling(device: torch.device) -> None:
    print("| Ten times the values | Time | Ratio | Memory | Ratio |\n| --- " + "| ---: " * 4 + "|")
    for name, *sizes in [
        ("Even rows, ten times as many", EVEN, EVEN * 10),
        ("Even rows, ten times as long", EVEN, [10 * length for length in EVEN]),
        ("Skewed rows, ten times as long", SKEWED, [10 * length for length in SKEWED]),
    ]:
        short, long = milliseconds(*(amax_on(device, lengths) for lengths in sizes))
        small, large = map(megabytes, sizes)
        print(
            f"| {name} | {short:.1f} → {long:.1f} ms | {long / short:.1f} "
            f"| {small:.1f} → {large:.1f} MB | {large / small:.1f} |"
        )


def main() -> None:
    jax.config.update("jax_platforms", "cpu")  # JAX must not contend with torch_xla for a chip
    torch_bridge.enable()
    print_speed(torch_xla.device())
    print()
    print_scaling(torch_xla.device())


if __name__ == "__main__":
    main()
