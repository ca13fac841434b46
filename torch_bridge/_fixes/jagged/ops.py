"""aten ops on jagged XLA tensors, as differentiable functions of their values.

Each takes the aten overload and then its arguments.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array
from torch.autograd.forward_ad import unpack_dual

import xla_ops
from torch_bridge._fixes.jagged.layout import view
from torch_bridge._graph.jax_op import jax_op
from torch_bridge._runtime.dispatcher import OpOverload, canonicalize_dims, tree_map
from torch_bridge._runtime.nested import (
    NestedTensor,
    cached_extents,
    known_longest,
    ragged_dim,
    stored_values,
    view_dummy,
)
from torch_bridge._runtime.transforms import in_func_transform
from xla_ops.internal import Rows, widen

aten = torch.ops.aten
Dims = int | Sequence[int] | None

_BY_ROW = {
    getattr(aten, name): jax_op(getattr(xla_ops, f"jagged_{name}"))
    for name in ("amax", "amin", "argmax", "argmin", "max", "min", "sum", "mean")
}
_ONE_DIM = (aten.argmax, aten.argmin, aten.max, aten.min)
_softmax = jax_op(xla_ops.jagged_softmax)
_to_padded = jax_op(xla_ops.jagged_to_padded)
_from_padded = jax_op(xla_ops.jagged_from_padded)
_moveaxis = jax_op(lambda x, source, destination: jnp.moveaxis(x, source, destination))
# By the end of an op's name, so that "max" covers amax and argmax.
_IDENTITIES = {"max": xla_ops.max_identity, "min": xla_ops.min_identity}


def reduce(
    op: OpOverload, x: NestedTensor, dim: Dims = None, keepdim: bool = False, **options: Any
) -> Any:
    """A reduction over the ragged dimension, over regular ones, or across the batch."""
    listed = [dim] if isinstance(dim, int) else list(dim or ())
    dims = sorted({canonicalize_dims(x.dim(), d) for d in listed})  # the CPU allows repeats here
    ragged = ragged_dim(x)
    if dims == [ragged]:
        return _reduce_rows(op, x, keepdim, options.get("dtype"))
    if (0 in dims) != (ragged in dims):
        raise RuntimeError(
            f"{_name(op)}(): cannot reduce dims {listed} of a jagged tensor; reduce the ragged "
            f"dim {ragged} alone, other dims alone, or dims that include both 0 and {ragged}"
        )
    axes = [d - 1 for d in dims if d]
    values = _without_holes(op, x)
    if op.overloadpacket in _ONE_DIM:
        reduced = op(values, axes[0] if axes else None, keepdim)
    else:
        reduced = op(values, axes or [*range(values.dim())], keepdim, **options)
    if dims and ragged not in dims:
        ragged -= 0 if keepdim else sum(d < ragged for d in dims)
        return tree_map(lambda part: like(x, part, ragged), reduced)
    if op.overloadpacket is aten.mean and x.lengths() is not None:
        values = values.to(reduced.dtype)
        reduced = _mean_of_filled(values, x.offsets(), x.lengths(), ragged - 1, axes, keepdim)
    return reduced.unsqueeze(0) if keepdim else reduced


def reduce_all(op: OpOverload, x: NestedTensor, **options: Any) -> torch.Tensor:
    """The overloads that take no `dim`."""
    if op is aten.mean.default:
        return reduce(aten.mean.dim, x, **options)
    return op(_without_holes(op, x), **options)


def softmax(op: OpOverload, x: NestedTensor, dim: int, half_to_float: bool) -> torch.Tensor:
    dim = canonicalize_dims(x.dim(), dim)
    if not dim:
        raise RuntimeError("softmax(): cannot normalize over the batch dim of a jagged tensor")
    if dim != ragged_dim(x):
        return like(x, op(_without_holes(op, x), dim - 1, half_to_float))
    if not x.is_floating_point():
        raise NotImplementedError(f"softmax(): needs floating-point input, got {x.dtype}")
    values = rows_first(x).float() if half_to_float else rows_first(x)
    return like(x, moved(_softmax(values, x.offsets(), lengths=x.lengths()), 0, dim - 1))


def to_padded(
    op: OpOverload, input: NestedTensor, padding: float, output_size: Sequence[int] | None = None
) -> torch.Tensor:
    """As on the CPU, only the ragged entry of `output_size` counts."""
    x, values = input, rows_first(input)
    if output_size is None:
        width = len(values) if known_longest(x) is None else known_longest(x)
    elif len(output_size) == x.dim() and output_size[ragged_dim(x)] >= 0:
        width = output_size[ragged_dim(x)]
    else:
        raise RuntimeError(
            f"to_padded_tensor(): needs {x.dim()} sizes, none negative, got {output_size}"
        )
    padding = _as_element(padding, x.dtype)
    padded = _to_padded(values, x.offsets(), padding, lengths=x.lengths(), max_length=int(width))
    return moved(padded, 1, ragged_dim(x))


def from_padded(
    op: OpOverload,
    padded: torch.Tensor,
    offsets: torch.Tensor,
    dummy: NestedTensor,
    ragged_idx: int = 1,
    min_seqlen: torch.Tensor | None = None,
    max_seqlen: torch.Tensor | None = None,
    sum_S: int | None = None,
) -> NestedTensor:
    total = int(offsets[-1] if sum_S is None else sum_S)
    values = _from_padded(moved(padded, ragged_idx, 1), offsets, total_length=total)
    values = moved(values, 0, ragged_idx - 1)
    return view(values, offsets, dummy, None, ragged_idx, min_seqlen, max_seqlen)


def _reduce_rows(op: OpOverload, x: NestedTensor, keepdim: bool, dtype: torch.dtype | None) -> Any:
    values, options = moved(_values_to_read(x), ragged_dim(x) - 1, 0), {}
    if op is aten.sum.dim_IntList:
        options["dtype"] = dtype
    elif dtype is not None:
        if not (dtype.is_floating_point or dtype.is_complex):
            raise RuntimeError(f"mean(): dtype must be floating-point or complex, got {dtype}")
        values = values.to(dtype)
    reduced = _BY_ROW[op.overloadpacket](values, x.offsets(), lengths=x.lengths(), **options)
    return tree_map(lambda part: part.unsqueeze(ragged_dim(x)), reduced) if keepdim else reduced


def _without_holes(op: OpOverload, x: NestedTensor) -> torch.Tensor:
    """The values, with the identity of `op` in place of those that are in no row."""
    if x.lengths() is None:
        return values_of(x)
    filled = _fill_holes(rows_first(x), x.offsets(), x.lengths(), _IDENTITIES.get(_name(op)[-3:]))
    return moved(filled, 0, ragged_dim(x) - 1)


@jax_op
def _fill_holes(
    values: Array, offsets: Array, lengths: Array, identity: Callable[..., Any] | None
) -> Array:
    fill = 0 if identity is None else identity(values.dtype)
    return Rows.of(offsets, lengths, len(values)).keep(values, fill)


@jax_op
def _mean_of_filled(
    values: Array, offsets: Array, lengths: Array, ragged: int, axes: list[int], keepdim: bool
) -> Array:
    """The mean of the values in rows, given that the holes between them hold zeros."""
    (wide,), dtype = widen(values)
    size = values.shape[ragged]
    occupied = Rows.of(offsets, lengths, size).lengths.sum().astype(wide.dtype) / size
    return (jnp.mean(wide, tuple(axes) or None, keepdims=keepdim) / occupied).astype(dtype)


def _as_element(number: float, dtype: torch.dtype) -> float:
    """`number` as `dtype` holds it, or the CPU's error if it overflows."""
    # Two elements, because torch fills a single float16 without checking.
    return torch.full((2,), number, dtype=dtype, device="cpu")[0].item()


def values_of(x: NestedTensor) -> torch.Tensor:
    # In inference mode torch_xla can take no view of a tensor that was made outside it.
    return stored_values(x) if torch.is_inference_mode_enabled() else x.values()


def _values_to_read(x: NestedTensor) -> torch.Tensor:
    """`x.values()` takes as long as the rest of a reduction, and only derivatives need it."""
    has_derivative = x.requires_grad or in_func_transform() or unpack_dual(x).tangent is not None
    return values_of(x) if has_derivative else stored_values(x)


def rows_first(x: NestedTensor) -> torch.Tensor:
    return moved(values_of(x), ragged_dim(x) - 1, 0)


def moved(tensor: torch.Tensor, source: int, destination: int) -> torch.Tensor:
    return tensor if source == destination else _moveaxis(tensor, source, destination)


def like(x: NestedTensor, values: torch.Tensor, ragged: int | None = None) -> NestedTensor:
    """`values` in the rows of `x`."""
    seqlens = cached_extents(x)
    return view(values, x.offsets(), view_dummy(), x.lengths(), ragged or ragged_dim(x), *seqlens)


def _name(op: OpOverload) -> str:
    return op.overloadpacket.__name__
