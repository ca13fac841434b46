"""Asking the CPU what it makes of a signature, with stand-ins for the tensors."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_bridge._dispatch import schema
from torch_bridge._runtime.dispatcher import OpOverload, parameters_of, tree_leaves

_MOST_ELEMENTS = 2**16
Values = Sequence[Any]


def check_on_cpu(op: OpOverload, values: Values) -> Exception | None:
    """Raise the CPU's error for bad shapes or options. Return it, if only dtypes are at fault."""
    call, values = _callable(op, values), _each_tensor(values, _on_meta)
    ordinary = [_in_dtype(op, values, dtype) for dtype in (torch.float32, torch.int64)]
    shrunk = _is_large_and_sound(call, [values, *ordinary])
    if shrunk and op.namespace != "aten":
        return None  # a library's kernel may trust the shapes, and read beyond a miniature

    def error_for(values: Values) -> Exception | None:
        return _error_on_cpu(call, _miniature(op, values) if shrunk else values)

    error = error_for(values)
    if error is None:
        return None
    missing_kernel = isinstance(error, NotImplementedError)
    if not missing_kernel and not error_for(_with_harmless_scalars(op, values)):
        raise error
    others = [error_for(other) for other in ordinary]
    if None in others:
        return error
    if shrunk:  # the miniature's own shapes do not fit
        return error if missing_kernel else None
    for found in (error, *others):
        if found and not isinstance(found, NotImplementedError):
            raise found
    return error


def _callable(op: OpOverload, values: Values) -> Callable[..., Any]:
    # The dispatcher hands us numbers in place of tensors, but few overloads take them back.
    pairs = zip(parameters_of(op), values, strict=True)
    wrapped = any(str(p.type) == "Tensor" and isinstance(v, numbers.Number) for p, v in pairs)
    return schema.by_position(op, op.overloadpacket if wrapped else op)


def _is_large_and_sound(call: Callable[..., Any], variants: list[Values]) -> bool:
    """Whether the call is too large to compute for nothing, and its shapes seem to fit."""
    for values in variants:
        try:
            results = call(*values)
        except NotImplementedError:
            results = None
        except Exception:
            continue
        leaves = tree_leaves((values, results))
        return any(x.numel() > _MOST_ELEMENTS for x in leaves if isinstance(x, torch.Tensor))
    return False


def _error_on_cpu(call: Callable[..., Any], values: Values) -> Exception | None:
    errors = []
    # Some values are refused too: 0 as a divisor, 1 as an index into a single element.
    for number in (0, 1):
        try:
            call(*(_filled(v, number) if isinstance(v, torch.Tensor) else v for v in values))
        except Exception as error:
            errors.append(error.with_traceback(None))
        else:
            return None
    return errors[0]


def _filled(like: torch.Tensor, number: int) -> torch.Tensor:
    """A large one has a single element of memory. The CPU checks shapes before it allocates."""
    expanded = torch.full((), number, dtype=like.dtype, device="cpu").expand(like.shape)
    return expanded if like.numel() > _MOST_ELEMENTS else expanded.contiguous()


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _each_tensor(values: Values, change: Callable[[torch.Tensor], torch.Tensor]) -> Values:
    return [change(value) if isinstance(value, torch.Tensor) else value for value in values]


def _miniature(op: OpOverload, values: Values) -> Values:
    def at_most_two(sizes: Sequence[Any]) -> list[Any]:
        return [min(size, 2) for size in sizes]

    return [
        at_most_two(value) if type(value) is list and not name.startswith("dim") else value
        for name, value in zip(
            schema.names_of(op),
            _each_tensor(values, lambda x: x.new_empty(at_most_two(x.shape))),
            strict=True,
        )
    ]


def _in_dtype(op: OpOverload, values: Values, dtype: torch.dtype) -> Values:
    """`values` with all data in `dtype`, and indices and masks in the dtypes that all ops take."""

    def cast(name: str, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return dtype if isinstance(value, torch.dtype) else value
        selecting = torch.bool if name in ("condition", "mask") else torch.int64
        kind = selecting if schema.is_index(op, name) else dtype
        return value.new_empty(value.shape, dtype=kind)

    return [cast(*pair) for pair in zip(schema.names_of(op), values, strict=True)]


def _with_harmless_scalars(op: OpOverload, values: Values) -> Values:
    pairs = zip(schema.traced_parameters(op, ()), values, strict=True)
    return [
        type(v)(1) if traced and isinstance(v, int | float | complex) else v for traced, v in pairs
    ]
