"""Timing and tables, shared by the benchmarks."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch_xla.core import xla_model
from torch_xla.debug import metrics

import torch_bridge

STOCK, FIXED = functools.partial(torch_bridge.enabled, only=[]), torch_bridge.enabled


class Side(NamedTuple):
    """A call to time, and the setting to time it in."""

    call: Callable[[], object]
    setting: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext


def median_seconds(*sides: Side, rounds: int = 5, repeats: int = 3) -> list[float]:
    """The sides take turns, so that a busy machine slows them all. Each turn starts untimed."""
    samples: list[list[float]] = [[] for _ in sides]
    for _ in range(rounds):
        for (call, setting), record in zip(sides, samples, strict=True):
            with setting():
                call()
                record.extend(seconds(call) for _ in range(repeats))
    return [statistics.median(record) for record in samples]


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def count(metric: str) -> int:
    """How often torch_xla has recorded `metric`, such as "ExecuteTime"."""
    return (metrics.metric_data(metric) or [0])[0]


def executions(call: Callable[[], object]) -> int:
    xla_model.wait_device_ops()
    before = count("ExecuteTime")
    call()
    xla_model.wait_device_ops()
    return count("ExecuteTime") - before


def print_header(*columns: str) -> None:
    print()
    print_row(columns)
    print_row(["---", *["---:"] * (len(columns) - 1)])


def print_row(cells: Sequence[object]) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
