"""Judge cells in worker processes, with the fixes or on stock torch_xla."""

import functools
import gc
import importlib
import math
import os
import traceback
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from stablehlo.internal import WorkerLost

from .cells import Cell
from .judge import judge
from .results import Result, Verdict
from .workers import Batch, Limits, run_batches

CPU_SECONDS_PER_CELL = 240
SECONDS_PER_CELL = 3600  # for a deadlock, which uses no CPU; long, since the machine may be busy
CELLS_PER_WORKER = 400  # a process keeps every program that it has compiled
ENVIRONMENT = {
    "PJRT_DEVICE": "CPU",
    "TPU_SKIP_MDS_QUERY": "1",
    "JAX_PLATFORMS": "cpu",
    # By default the CPU plugin's max and min drop NaN, which is no fault of a lowering.
    "XLA_FLAGS": "--xla_cpu_enable_fast_min_max=false",
}
# These save up to half the time, but the machine code is no longer what users get.
FAST_COMPILE = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
)


class _Task(NamedTuple):
    cell: Cell
    side: str
    seed: int
    verbose: bool

    def __call__(self) -> Verdict:
        heading = f"{self.side} {self.cell.op} {self.cell.column}" if self.verbose else None
        try:
            return judge(self.cell.trials(self.seed), show_inputs_of=heading)
        except Exception as error:
            where = traceback.extract_tb(error.__traceback__)[-1]
            fault = f"{repr(error)[:160]} in {where.name}, line {where.lineno}"
            return Verdict("broken", {"harness": fault}, [])


def set_environment(*, fast_compile: bool) -> None:
    """Call this before any check is imported, since some libraries import torch_xla."""
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    if fast_compile:
        os.environ["XLA_FLAGS"] += f" {FAST_COMPILE}"


def run_cells(
    checks: Sequence[Sequence[Cell]],
    sides: Sequence[str],
    *,
    seed: int,
    jobs: int,
    gibibytes: float,
    verbose: bool,
) -> Iterator[Result]:
    """Yield a result for each cell of each check on each side, as it ends."""
    _prepare_to_fork()
    batches = [
        Batch(functools.partial(_set_up, side), [_Task(cell, side, seed, verbose) for cell in part])
        for side in sides
        for cells in checks
        for part in _parts(cells, jobs)
    ]
    limits = Limits(CPU_SECONDS_PER_CELL, SECONDS_PER_CELL, int(gibibytes * 2**30))
    for task, outcome in run_batches(batches, jobs, limits):
        if isinstance(outcome, WorkerLost):
            outcome = Verdict("aborts", {"process": f"aborts: {outcome}"}, [])
        yield Result(task.cell.check, task.cell.op, task.cell.column, task.side, seed, outcome)


def _parts(cells: Sequence[Cell], jobs: int) -> list[Sequence[Cell]]:
    size = min(CELLS_PER_WORKER, math.ceil(len(cells) / jobs))
    return [cells[start : start + size] for start in range(0, len(cells), size)]


def _prepare_to_fork() -> None:
    """Do once what every worker needs. None of it starts a runtime, which a fork would break."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for module in ("torch_xla", "jax"):
        importlib.import_module(module)
    gc.freeze()  # or each worker's collector would walk, and so copy, all that is imported


def _set_up(side: str) -> None:
    if side == "ours":
        importlib.import_module("torch_bridge").enable()
    importlib.import_module("torch_xla").device()
