"""The lines of a program, as its author would look for them."""

import functools
import itertools
import os
import sys
import sysconfig
import traceback
from collections.abc import Hashable, Iterable
from pathlib import Path
from types import CodeType
from typing import Literal

import torch

from torch_bridge._runtime import xla

# Files and line numbers, outermost first.
Stack = tuple[tuple[str, int], ...]

_INSTALLED = ("site-packages", "dist-packages")
_OURS = str(Path(__file__).parents[2]) + os.sep
_START = os.getcwd() + os.sep


def programs_part(stack: Iterable[tuple[str, int]]) -> Stack:
    """`stack` without the frames of Python, torch, torch_xla and this package."""
    return tuple(frame for frame in stack if _describe(frame[0])[0] != "framework")


def current_stack() -> Stack:
    frames = traceback.walk_stack(sys._getframe())
    return programs_part((frame.f_code.co_filename, line) for frame, line in frames)[::-1]


def current_way() -> Hashable:
    """Tells the calls that led here from all others, even from those of the same lines."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return tuple(
        _position(frame.f_code, frame.f_lasti)
        for frame in frames
        if not frame.f_code.co_filename.startswith(_OURS)
    )


@functools.lru_cache(maxsize=2**14)
def line_of(stack: Stack) -> str:
    """The innermost line of the user's own code, and that of any library that it called."""
    own = [frame for frame in stack if _describe(frame[0])[0] == "own"]
    shown = dict.fromkeys([*own[-1:], *stack[-1:]])
    return " > ".join(f"{_describe(file)[1]}:{line}" for file, line in shown)


@functools.lru_cache(maxsize=2**12)
def _position(code: CodeType, offset: int) -> Hashable:
    """Not the offset itself, which moves as Python specialises a call."""
    return code.co_filename, next(itertools.islice(code.co_positions(), offset // 2, None), None)


@functools.cache
def _describe(file: str) -> tuple[Literal["own", "library", "framework"], str]:
    """Whose file it is, and its short name."""
    packages = (f"{package.__path__[0]}{os.sep}" for package in (torch, xla.torch_xla()))
    if file.startswith(("<", _OURS, *packages)):
        return "framework", file
    for folder in _INSTALLED:
        if (name := file.rpartition(f"{folder}{os.sep}")[2]) != file:
            return "library", name
    if file.startswith(sysconfig.get_path("stdlib") + os.sep):
        return "framework", file
    return "own", file.removeprefix(_START)
