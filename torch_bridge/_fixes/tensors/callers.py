"""Whose call of an op is running: a line of the program's, or the inner call of a fix."""

import enum
import functools
import traceback
from types import FrameType
from typing import NamedTuple

from torch_bridge._runtime import targets


class Line(NamedTuple):
    file: str
    number: int
    module: str


class _Role(enum.Enum):
    TRACER = enum.auto()  # runs a function on stand-ins, to make a program of it
    FIX = enum.auto()
    HANDS_ON = enum.auto()  # what a fix knows as `stock`
    LAYER = enum.auto()  # of torch.nn, which only the program calls
    LIBRARY = enum.auto()
    PROGRAM = enum.auto()


# By the start of a module's name. The first match decides.
_ROLES = {
    (
        *targets.TRACERS,
        "torch_bridge._runtime.loops.",
        "torch_bridge._graph.recordings.",
    ): _Role.TRACER,
    ("torch_bridge._fixes.",): _Role.FIX,
    ("torch_bridge._dispatch.blame.",): _Role.HANDS_ON,
    ("torch.nn.modules.",): _Role.LAYER,
    ("torch.", "torch_xla.", "torch_bridge._", "contextlib."): _Role.LIBRARY,
}


def calling_line(rule: FrameType) -> Line | None:
    """The innermost line outside torch that led to the frame of an op's `rule`.

    None if a fix made the call for its own ends, or if the operands are a tracer's stand-ins.
    """
    line, is_programs, callee = None, False, _Role.LIBRARY
    frame = rule.f_back
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        role = _role_of(module)
        if role is _Role.TRACER:
            return None
        if role is _Role.FIX and not is_programs:
            is_nested = frame.f_globals is rule.f_globals  # torch_xla's kernel calls another op
            if is_nested or callee not in (_Role.HANDS_ON, _Role.FIX):
                return None
        elif role is _Role.LAYER:
            is_programs = True
        elif role is _Role.PROGRAM and line is None:
            line, is_programs = Line(frame.f_code.co_filename, frame.f_lineno, module), True
        frame, callee = frame.f_back, role
    return line or Line("<unknown>", 0, "")


def is_in_tracer() -> bool:
    """Whether the operands of the op that is running are a tracer's stand-ins."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return _Role.TRACER in map(_role_of, modules)


@functools.cache
def _role_of(module: str) -> _Role:
    matches = (role for starts, role in _ROLES.items() if f"{module}.".startswith(starts))
    return next(matches, _Role.PROGRAM)
