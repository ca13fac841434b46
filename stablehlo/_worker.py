"""Calling a function in a second process, so that an abort or a hang costs only that call."""

import contextlib
import multiprocessing
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any


class WorkerLost(Exception):
    """The process died or ran out of time."""


class Worker:
    """One process, started on the first call and again after it is lost."""

    def __init__(self, fn: Callable[..., Any], start_method: str = "spawn") -> None:
        self._fn = fn
        self._context: Any = multiprocessing.get_context(start_method)  # fork only before JAX runs
        self._process: Any = None

    def call(self, *args: Any, timeout: float | None = None) -> Any:
        self.send(*args)
        if not self._pipe.poll(timeout):
            self.close()
            raise WorkerLost(f"no result after {timeout:g} s")
        return self.receive()

    def send(self, *args: Any) -> None:
        if not self._process:
            self._pipe, theirs = self._context.Pipe()
            process = self._context.Process(target=_serve, args=(self._fn, theirs, self._pipe))
            process.start()
            theirs.close()
            self._process = process
        with contextlib.suppress(ConnectionError):  # `receive` reports the loss
            self._pipe.send(args)

    def fileno(self) -> int:
        """Lets `multiprocessing.connection.wait` tell which worker is ready for `receive`."""
        return self._pipe.fileno()

    def receive(self) -> Any:
        """Return the function's result, or raise its exception."""
        try:
            result, error = self._pipe.recv()
        except (EOFError, ConnectionError):
            (process := self._process).join()
            self.close()
            raise WorkerLost(f"the process died with status {process.exitcode}") from None
        if error:
            raise error
        return result

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.join()
            self._pipe.close()
        self._process = None


def _serve(fn: Callable[..., Any], pipe: Connection, parents_end: Connection) -> None:
    parents_end.close()  # or a forked process would outlive a parent that is killed
    while True:
        args = pipe.recv()
        try:
            pipe.send((fn(*args), None))
        except Exception as error:
            error.add_note(traceback.format_exc())
            pipe.send((None, error))
