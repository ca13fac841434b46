"""The public functions by name, for the tools that offer every one."""

import inspect
from collections.abc import Callable
from typing import Any

import xla_ops


def array_functions() -> dict[str, Callable[..., Any]]:
    """The functions of `xla_ops` that take arrays. The others take only a dtype."""
    functions = {name: getattr(xla_ops, name) for name in sorted(xla_ops.__all__)}
    return {name: fn for name, fn in functions.items() if _first_parameter(fn) != "dtype"}


def _first_parameter(fn: Callable[..., Any]) -> str:
    return next(iter(inspect.signature(fn).parameters))
