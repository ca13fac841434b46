"""The process that a crash or a hang is confined to."""

import contextlib
import operator
import os
import signal

import pytest

from stablehlo._worker import Worker, WorkerLost


def test_a_worker_passes_errors_on_and_outlives_a_crash():
    with contextlib.closing(Worker(operator.call)) as worker:
        first = worker.call(os.getpid)
        with pytest.raises(ValueError, match=r"(?s)invalid literal.*Traceback"):
            worker.call(int, "x")
        assert worker.call(os.getpid) == first != os.getpid()
        with pytest.raises(WorkerLost, match="died with status -9"):
            worker.call(signal.raise_signal, signal.SIGKILL)
        assert worker.call(os.getpid) != first


def test_a_worker_that_hangs_is_stopped():
    with pytest.raises(WorkerLost, match="no result after"):
        Worker(signal.pause).call(timeout=0.01)
