"""A function with its arguments, split into arrays and constants."""

import difflib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from xla_ops.internal import array_functions


def op_named(name: str) -> Callable[..., Any]:
    functions = array_functions()
    if name not in functions:
        close = difflib.get_close_matches(name, functions)
        hint = f"did you mean {' or '.join(close)}?" if close else f"it has {', '.join(functions)}"
        raise ValueError(f"xla_ops has no array function {name!r}; {hint}")
    return functions[name]


class Call:
    """`fn(*args, **kwargs)` as a function of the arguments that have a shape and a dtype.

    Attributes:
        inputs: Those arguments: first the positional ones, then the keywords in the order given.
    """

    def __init__(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self.fn, self._keywords = fn, tuple(kwargs)
        self._leaves, self._tree = jax.tree.flatten((args, tuple(kwargs.values())))
        self.inputs = tuple(filter(_is_array, self._leaves))

    def arguments(self, *arrays: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and keyword arguments, with `arrays` in the place of `inputs`."""
        rest = iter(arrays)
        leaves = [next(rest) if _is_array(leaf) else leaf for leaf in self._leaves]
        args, values = jax.tree.unflatten(self._tree, leaves)
        return args, dict(zip(self._keywords, values, strict=True))

    def __call__(self, *arrays: Any) -> Any:
        args, kwargs = self.arguments(*arrays)
        return self.fn(*args, **kwargs)


def _is_array(value: Any) -> bool:
    # Scalar types such as np.float32, and their instances, have both attributes too.
    constant = isinstance(value, type | np.generic)
    return hasattr(value, "shape") and hasattr(value, "dtype") and not constant
