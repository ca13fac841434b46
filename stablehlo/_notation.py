"""Arguments as they are written on the command line."""

import ast
import contextlib
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def parse_arguments(words: Sequence[str]) -> tuple[list[Any], dict[str, Any]]:
    """Positional and keyword arguments from words such as `float32[4,8]`, `1` and `nan=-inf`."""
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    for word in words:
        if keyword := re.fullmatch(r"(\w+)=(.*)", word):
            kwargs[keyword[1]] = _value(keyword[2])
        elif kwargs:
            raise ValueError(f"the positional argument {word!r} follows a keyword argument")
        else:
            args.append(_value(word))
    return args, kwargs


def parse_dtype(name: str) -> np.dtype:
    # NumPy would also read "f16", as a float of 16 bytes.
    with contextlib.suppress(TypeError):
        if (dtype := jnp.dtype(name)).name == name:
            return dtype
    raise ValueError(f"unknown dtype {name!r}; expected a name such as bool, int64 or bfloat16")


def _value(word: str) -> Any:
    if array := re.fullmatch(r"(\w+)\[\s*((?:\d+\s*,\s*)*\d*)\s*\]", word):
        shape = tuple(map(int, re.findall(r"\d+", array[2])))
        return jax.ShapeDtypeStruct(shape, parse_dtype(array[1]))
    for parse in (ast.literal_eval, float, parse_dtype):
        with contextlib.suppress(ValueError, SyntaxError):
            return parse(word)
    if word.isidentifier():
        return word
    raise ValueError(
        f"cannot read {word!r}; expected an array such as float32[4,8], a dtype, a word or a "
        "Python literal"
    )
