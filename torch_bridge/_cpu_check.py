"""Rejecting what the CPU rejects, by asking the CPU. It is asked once per signature."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

_SMALL_INPUT, _SMALL_BROADCAST = 2**16, 2**22


def check_on_cpu(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raise what `op` raises on the CPU for tensors of these shapes and dtypes."""
    # The dispatcher hands us numbers in place of tensors, but few overloads take them back.
    pairs = zip(op._schema.arguments, args, strict=False)
    wrapped = any(str(p.type) == "Tensor" and isinstance(v, numbers.Number) for p, v in pairs)
    call = op.overloadpacket if wrapped else op

    def run(make: Callable[[torch.Tensor], torch.Tensor]) -> Exception | None:
        stand_in_args, stand_in_kwargs = tree_map_only(torch.Tensor, make, (args, kwargs))
        try:
            call(*stand_in_args, **stand_in_kwargs)
        except Exception as error:
            return error
        return None

    leaves = tree_leaves((args, kwargs))
    sizes = sorted(leaf.numel() for leaf in leaves if isinstance(leaf, torch.Tensor))
    if sizes[-1] > _SMALL_INPUT or math.prod(sizes[-2:]) > _SMALL_BROADCAST:
        # Too large to compute for nothing. The meta kernel knows the shapes, and a miniature the
        # dtypes; the CPU has the last word only if one of them objects.
        wrong_shape = run(lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"))
        miniature = run(lambda t: _filled(1, [min(size, 2) for size in t.shape], t.dtype))
        if not wrong_shape and not isinstance(miniature, NotImplementedError):
            return
    # Some values are refused too: 0 as a divisor, 1 as an index into a single element.
    error = run(lambda t: _filled(0, t.shape, t.dtype))
    if error and run(lambda t: _filled(1, t.shape, t.dtype)):
        raise error


def _filled(value: int, shape: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.full(shape, value, dtype=dtype, device="cpu")
