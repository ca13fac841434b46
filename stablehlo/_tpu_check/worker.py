"""Running calls in a second process, so that an abort or a hang costs only that call."""

import multiprocessing
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any


class WorkerLost(Exception):
    """The process died or ran out of time."""


class Worker:
    """One process, started on the first call and again after it is lost."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._running: tuple[BaseProcess, Connection] | None = None

    def call(self, fn: Callable[..., Any], *args: Any) -> Any:
        """`fn(*args)`, or the exception that it raises."""
        process, pipe = self._running = self._running or _start()
        try:
            pipe.send((fn, args))
            if not pipe.poll(self._timeout):
                self.close()
                raise WorkerLost(f"no result after {self._timeout:g} s")
            result, error = pipe.recv()
        except (EOFError, ConnectionError):
            process.join()
            self.close()
            raise WorkerLost(f"the process died with status {process.exitcode}") from None
        if error:
            raise error
        return result

    def close(self) -> None:
        if self._running:
            process, pipe = self._running
            process.kill()
            process.join()
            pipe.close()
        self._running = None


def _start() -> tuple[BaseProcess, Connection]:
    context = multiprocessing.get_context("spawn")  # JAX's threads do not survive a fork
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,), daemon=True)
    process.start()
    theirs.close()
    return process, ours


def _serve(pipe: Connection) -> None:
    while True:
        fn, args = pipe.recv()
        try:
            pipe.send((fn(*args), None))
        except Exception as error:
            pipe.send((None, error))
