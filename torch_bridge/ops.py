"""The array functions of `xla_ops` on XLA tensors, through `jax_op`. They need no `enable()`.

>>> import torch, torch_xla
>>> x = torch.tensor([float("nan"), 1e6]).to(torch_xla.device())
>>> saturating_cast(x, torch.int8).tolist()
[0, 127]
"""

import functools
import inspect
import operator
import types
import typing
from collections.abc import Callable
from typing import Any

import jax
import torch
from jax.typing import ArrayLike, DTypeLike

from torch_bridge._graph.jax_op import jax_op
from xla_ops.internal import array_functions

_IN_TORCH = [(ArrayLike, torch.Tensor | float), (DTypeLike, torch.dtype), (jax.Array, torch.Tensor)]


def _alternatives(annotation: Any) -> list[Any]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return list(typing.get_args(annotation)) if is_union else [annotation]


def _for_torch(annotation: Any) -> Any:
    """`annotation` with torch's types in place of JAX's."""
    if typing.get_origin(annotation) is tuple:
        return types.GenericAlias(tuple, tuple(map(_for_torch, typing.get_args(annotation))))
    kinds = _alternatives(annotation)
    for in_jax, in_torch in _IN_TORCH:
        replaced = _alternatives(in_jax)
        if all(kind in kinds for kind in replaced):
            kinds = [in_torch, *(kind for kind in kinds if kind not in replaced)]
    return functools.reduce(operator.or_, kinds)


def _on_tensors(fn: Callable[..., Any]) -> Callable[..., Any]:
    op, signature = jax_op(fn), inspect.signature(fn)
    op.__module__, op.__qualname__ = __name__, op.__name__
    op.__doc__ = inspect.cleandoc(fn.__doc__ or "").partition("\n\n>>>")[0]  # its example is JAX's
    vars(op)["__signature__"] = signature.replace(
        parameters=[
            p.replace(annotation=_for_torch(p.annotation)) for p in signature.parameters.values()
        ],
        return_annotation=_for_torch(signature.return_annotation),
    )
    return op


_OPS = {name: _on_tensors(fn) for name, fn in array_functions().items()}
__all__ = list(_OPS)
globals().update(_OPS)


def __getattr__(name: str) -> Callable[..., Any]:
    raise AttributeError(f"torch_bridge.ops has no {name!r}; it has {', '.join(_OPS)}")
