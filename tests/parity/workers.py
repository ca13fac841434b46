"""Run tasks in forked processes, so that one that aborts or hangs costs only itself."""

import collections
import multiprocessing
import os
import resource
import signal
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple


class Batch(NamedTuple):
    """Tasks that share a process, which calls `set_up` first."""

    set_up: Callable[[], None]
    tasks: Sequence[Callable[[], Any]]


class Limits(NamedTuple):
    cpu_seconds_per_task: float
    seconds_per_task: int
    bytes_per_worker: int


class Died(NamedTuple):
    """The outcome of a task that ended its process. A negative code is a signal's number."""

    exit_code: int


class SetUpError(Exception):
    """A worker could not get as far as its first task."""


def run_batches(batches: Iterable[Batch], jobs: int, limits: Limits) -> Iterator[tuple[Any, Any]]:
    """Yield each task with its outcome as it ends, from at most `jobs` processes at a time."""
    waiting = collections.deque(batches)
    running: dict[Connection, _Worker] = {}
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                worker = _Worker(waiting.popleft(), limits)
                running[worker.outcomes] = worker
            for connection in wait(running):
                worker = running[connection]
                yield from worker.receive()
                if connection.closed:
                    del running[connection]
                    if worker.remaining:
                        waiting.appendleft(Batch(worker.set_up, worker.remaining))
    finally:
        for worker in running.values():
            worker.process.kill()


class _Worker:
    def __init__(self, batch: Batch, limits: Limits) -> None:
        self.set_up, self.remaining = batch.set_up, list(batch.tasks)
        self.ready = False
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 (closed when the process has ended)
        self.outcomes, sink = multiprocessing.Pipe(duplex=False)
        self.process = multiprocessing.get_context("fork").Process(
            target=_work, args=(batch, limits, sink, self.log.fileno())
        )
        self.process.start()
        sink.close()

    def receive(self) -> Iterator[tuple[Any, Any]]:
        try:
            outcome = self.outcomes.recv()
        except EOFError:
            self._close()
            if self.remaining:
                yield self.remaining.pop(0), Died(self.process.exitcode)
            return
        if self.ready:
            yield self.remaining.pop(0), outcome
        self.ready = True

    def _close(self) -> None:
        self.outcomes.close()
        self.process.join()
        with self.log:
            if not self.ready:
                self.log.seek(0)
                raise SetUpError(self.log.read().decode(errors="replace")[-2000:])


def _work(batch: Batch, limits: Limits, sink: Connection, log: int) -> None:
    os.dup2(log, 2)
    resource.setrlimit(resource.RLIMIT_DATA, (limits.bytes_per_worker,) * 2)
    _restart_timers(limits)
    batch.set_up()
    sink.send("ready")
    for task in batch.tasks:
        _restart_timers(limits)
        sink.send(task())
    os._exit(0)  # without waiting for threads that a task left behind


def _restart_timers(limits: Limits) -> None:
    """Their signals have no handler, so they end the process even in the middle of native code."""
    signal.setitimer(signal.ITIMER_PROF, limits.cpu_seconds_per_task)
    signal.alarm(limits.seconds_per_task)
