"""Share tasks among forked workers, each under limits of time and memory."""

import collections
import functools
import os
import resource
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.connection import wait
from typing import Any, NamedTuple

from stablehlo.internal import Worker, WorkerLost

SET_UP = None  # the step before a worker's first task; the others are indices of tasks


class Batch(NamedTuple):
    """Tasks that share a process, which calls `set_up` first."""

    set_up: Callable[[], None]
    tasks: Sequence[Callable[[], Any]]


class Limits(NamedTuple):
    cpu_seconds_per_task: float
    seconds_per_task: int
    bytes_per_worker: int


def run_batches(batches: Iterable[Batch], jobs: int, limits: Limits) -> Iterator[tuple[Any, Any]]:
    """Yield each task as it ends, with its result or, if it ended its process, a `WorkerLost`."""
    waiting = collections.deque(batches)
    running: dict[Worker, tuple[Batch, list[int | None]]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                batch = waiting.popleft()
                worker = Worker(functools.partial(_take_step, batch, limits), "fork")
                running[worker] = batch, [SET_UP, *range(len(batch.tasks))]
                worker.send(SET_UP)
            for worker in wait(running):
                batch, steps = running[worker]
                step = steps.pop(0)
                try:
                    outcome = worker.receive()
                except WorkerLost as lost:
                    if step is SET_UP:
                        raise
                    outcome = lost
                    steps[:0] = [SET_UP] if steps else []
                if steps:
                    worker.send(steps[0])
                else:
                    worker.close()
                    del running[worker]
                if step is not SET_UP:
                    yield batch.tasks[step], outcome
    finally:
        for worker in running:
            worker.close()


def _take_step(batch: Batch, limits: Limits, step: int | None) -> Any:
    # These signals have no handler, so they end the process even in the middle of native code.
    signal.setitimer(signal.ITIMER_PROF, limits.cpu_seconds_per_task)
    signal.alarm(limits.seconds_per_task)
    if step is not SET_UP:
        return batch.tasks[step]()
    resource.setrlimit(resource.RLIMIT_DATA, (limits.bytes_per_worker,) * 2)
    batch.set_up()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # XLA writes pages about each fault
    return None
