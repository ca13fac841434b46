"""Telling an input that the CPU refuses from a fault of the harness, which must not hide as one."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any


def refusable(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For calling a native operator, whose errors would seem to come from its caller's frame."""
    return function(*args, **kwargs)


def is_refusal(error: Exception) -> bool:
    frames = traceback.extract_tb(error.__traceback__)
    in_harness = Path(frames[-1].filename).is_relative_to(Path(__file__).parent)
    return not in_harness or any(frame.name == refusable.__name__ for frame in frames)
