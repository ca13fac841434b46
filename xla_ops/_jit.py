"""Making a function one compiled call, with the results and errors that it has without `jit`."""

import contextlib
import contextvars
import functools
import inspect
import types
import typing
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])

_CONSTANTS = (
    types.NoneType,
    int,
    float,
    str,
    range,
    type,
    types.FunctionType,
    np.dtype,
    np.generic,
)
_FLOAT32 = np.dtype(np.float32)
_inlining = contextvars.ContextVar("inlining", default=False)


class _NotForJit(Exception):
    """An argument that `jit` would refuse or change."""


def jitted(fn: Function) -> Function:
    """`fn` as one compiled call. Parameters that are annotated to take an `Array` are traced.

    The others are static. A call that `jit` would refuse or change, such as one with an array for a
    static parameter or a number that its dtype cannot hold, runs `fn` as it is.
    """
    return jitted_converting(())(fn)


def jitted_converting(kind: Any, *names: str) -> Callable[[Function], Function]:
    """`jitted`, for a function that takes a `kind` of value in `names` as an array of its own."""

    def decorate(fn: Function) -> Function:
        parameters = inspect.signature(fn).parameters.values()
        positional = [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY]
        traced = {p.name for p in parameters if _is_traced(p)}

        def body(count: int, order: tuple[str, ...], constants: tuple[Any, ...], *xs: Any) -> Any:
            given = dict(zip(order, xs, strict=True)) | {k: _thawed(v) for k, v in constants}
            with inlining():
                return fn(*[given.pop(name) for name in positional[:count]], **given)

        body.__name__ = body.__qualname__ = fn.__name__
        program = jax.jit(body, static_argnums=(0, 1, 2), inline=True)

        def split(given: dict[str, Any]) -> tuple[Any, ...]:
            constants, operands, on_host = [], {}, []
            for name, value in given.items():
                if value is None or name not in traced:
                    constants.append((name, _frozen(value)))
                    continue
                if not isinstance(value, jax.Array):
                    on_host.append(name)
                    if name in names and isinstance(value, kind):
                        value = _as_array(value)
                operands[name] = value
            if on_host and not _are_ordinary(operands.values()):
                _admit(operands, on_host, positional[0])
            return tuple(operands), tuple(constants), *operands.values()

        @functools.wraps(naming_static_arguments(fn))
        def call(*args: Any, **kwargs: Any) -> Any:
            if not _inlining.get():
                given = dict(zip(positional, args, strict=False), **kwargs)
                if len(given) == len(args) + len(kwargs):
                    try:
                        arguments = split(given)
                    except _NotForJit:
                        pass
                    else:
                        return program(len(args), *arguments)
            return fn(*args, **kwargs)

        return cast(Function, call)

    return decorate


def naming_static_arguments(fn: Function) -> Function:
    """Adds them to the docstring. It stands alone on a function that has work to do on the host."""
    parameters = inspect.signature(fn).parameters.values()
    if fn.__doc__ and (static := [f"`{p.name}`" for p in parameters if not _is_traced(p)]):
        note = f"\n\nStatic arguments: {', '.join(static)}.\n\nArgs:"
        fn.__doc__ = inspect.cleandoc(fn.__doc__).replace("\n\nArgs:", note, 1)
    return fn


@contextlib.contextmanager
def inlining() -> Iterator[None]:
    """Inside a trace that is compiled as a whole, where another `jit` would only cost time."""
    token = _inlining.set(True)
    try:
        yield
    finally:
        _inlining.reset(token)


def _is_traced(parameter: inspect.Parameter) -> bool:
    return jax.Array in (parameter.annotation, *typing.get_args(parameter.annotation))


def _as_array(value: Any) -> np.ndarray:
    try:
        return np.asarray(value)
    except (TypeError, ValueError):  # it holds tracers, or rows of several lengths
        raise _NotForJit from None


def _are_ordinary(operands: Collection[Any]) -> bool:
    """A quick test for the commonest case: float32 arrays, and floats that float32 can hold."""
    has_array = False
    for x in operands:
        if type(x) is float:
            if abs(x) > 1e38:
                return False
        elif isinstance(x, jax.Array) and x.dtype is _FLOAT32:
            has_array = True
        else:
            return False
    return has_array


def _admit(operands: dict[str, Any], on_host: list[str], first: str) -> None:
    """Makes NumPy scalars Python's, and checks that each host value may be traced."""
    dtypes = tuple(x.dtype for x in operands.values() if isinstance(x, jax.Array | np.ndarray))
    if not dtypes or isinstance(operands.get(first), np.generic):
        raise _NotForJit
    if type(operands.get(first)) is int:
        dtypes += (np.dtype(np.int32),)
    for name in on_host:
        value = operands[name]
        if isinstance(value, np.generic):
            value = operands[name] = value.item()
        if type(value) in (int, float):
            survives = _number_survives(value, jax.dtypes.canonicalize_dtype(type(value)), dtypes)
        elif type(value) is np.ndarray and value.dtype.isnative and value.dtype.kind in "biufcV":
            held = jax.dtypes.canonicalize_dtype(value.dtype)
            survives = held == value.dtype or _survives(
                value, held, () if name == first else dtypes
            )
        else:
            survives = False
        if not survives:
            raise _NotForJit


def _survives(value: Any, held: np.dtype, dtypes: tuple[np.dtype, ...]) -> bool:
    """Whether `value` casts to each of `dtypes` alike, directly and by way of `held`."""
    exact = np.asarray(value)
    if exact.dtype == object:
        return False
    if not exact.size:
        return True
    with np.errstate(all="ignore"):
        narrow = exact.astype(held)
        return np.array_equal(np.isinf(exact), np.isinf(narrow)) and all(
            _casts_alike(exact.real, narrow.real, dtype)
            for dtype in {held, *dtypes}
            if jnp.issubdtype(dtype, jnp.number)
        )


def _casts_alike(exact: np.ndarray, narrow: np.ndarray, dtype: np.dtype) -> bool:
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if jnp.issubdtype(dtype, jnp.integer):  # out of range, the host raises or wraps
        limits = jnp.iinfo(dtype)
        if not limits.min <= exact.min().item() <= exact.max().item() <= limits.max:
            return False
    elif dtype.itemsize < 4:  # XLA may round twice
        narrow = narrow.astype(np.float32)
    return dtype == narrow.dtype or np.array_equal(
        exact.astype(dtype), narrow.astype(dtype), equal_nan=True
    )


_number_survives = functools.lru_cache(maxsize=256, typed=True)(_survives)


def _frozen(value: Any) -> tuple[type, Any]:
    """A key that tells 1 from 1.0 and True, and a list from a tuple."""
    if type(value) in (list, tuple):
        return type(value), tuple(map(_frozen, value))
    if not isinstance(value, _CONSTANTS):
        raise _NotForJit
    return type(value), value


def _thawed(frozen: tuple[type, Any]) -> Any:
    kind, value = frozen
    return kind(map(_thawed, value)) if kind in (list, tuple) else value
