"""Matrix products and attention on jagged XLA tensors, as dense ops on their values.

Where each row meets a matrix of its own, the rows are padded to one width. The products stay
torch_xla's, so that autocast and its precision setting hold.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

import xla_ops
from torch_bridge._fixes.jagged.ops import like, moved, rows_first, values_of
from torch_bridge._graph.jax_op import jax_op
from torch_bridge._runtime.nested import (
    NestedTensor,
    known_longest,
    ragged_dim,
    stored_values,
)

_to_padded = jax_op(xla_ops.jagged_to_padded)
_from_padded = jax_op(xla_ops.jagged_from_padded)
# Narrower padding would save little on a TPU's matrix unit, and each width is another program.
_LEAST_WIDTH = 128


def matmul(input: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    a, b = input, other
    if isinstance(a, NestedTensor) and isinstance(b, NestedTensor):
        if a.dim() == b.dim() and a.size(ragged_dim(a)) == b.size(ragged_dim(b)):
            if _from_end(a) == _from_end(b) < -2:
                return like(a, values_of(a) @ values_of(b))
            if (_from_end(a), _from_end(b)) == (-1, -2):
                width = _width(a)
                return _padded(a, width) @ _padded(b, width)
    elif isinstance(a, NestedTensor) and _from_end(a) != -1:
        if b.dim() == 2:
            return like(a, values_of(a) @ b)
        if _has_matrix_per_row(b, a):
            return _unpadded(_padded(a, _width(a)) @ b, a)
    elif isinstance(b, NestedTensor) and _from_end(b) != -2 and b.dim() > 2:
        if a.dim() == 2:
            return like(b, a @ values_of(b))
        if _has_matrix_per_row(a, b):
            return _unpadded(a @ _padded(b, _width(b)), b)
    raise RuntimeError(
        f"matmul(): cannot multiply shapes {tuple(a.shape)} and {tuple(b.shape)}; a jagged tensor "
        "takes one dense matrix, one for each row, or a jagged tensor with the same offsets, and "
        "the result can have one ragged dim at most"
    )


def bmm(input: torch.Tensor, mat2: torch.Tensor) -> torch.Tensor:
    if input.dim() != 3 or mat2.dim() != 3:
        raise ValueError(f"bmm(): needs 3-d operands, got {input.dim()}-d and {mat2.dim()}-d")
    return matmul(input, mat2)


def linear(
    input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    if not isinstance(input, NestedTensor) or any(
        isinstance(x, NestedTensor) for x in (weight, bias)
    ):
        raise ValueError("linear(): only the input can be jagged, not the weight or the bias")
    if _from_end(input) == -1:
        raise ValueError(f"linear(): the last dim cannot be ragged, got {tuple(input.shape)}")
    return like(input, F.linear(values_of(input), weight, bias))


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> torch.Tensor:
    """`F.scaled_dot_product_attention`. Each row of queries sees the same row of keys."""
    q, k, v = _checked_for_attention(query, key, value, attn_mask)
    attend: Callable[..., torch.Tensor] = F.scaled_dot_product_attention
    if _from_end(q) < -2:  # the ragged dim is one more batch dim
        return like(q, attend(*map(values_of, (q, k, v)), None, dropout_p, is_causal, **options))
    height = _width(q)
    width = height if k.offsets() is q.offsets() and k.lengths() is q.lengths() else _width(k)
    keys = torch.ones(_total(k), dtype=torch.bool, device=k.device)
    seen = _to_padded(keys, k.offsets(), False, lengths=k.lengths(), max_length=width)
    seen = seen.reshape(k.size(0), *[1] * (k.dim() - 2), width)
    if is_causal:
        seen = seen & torch.ones(height, width, dtype=torch.bool, device=k.device).tril()
    padded = _padded(q, height), _padded(k, width), _padded(v, width)
    return _unpadded(attend(*padded, seen, dropout_p, **options), q)


def _checked_for_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None
) -> tuple[NestedTensor, NestedTensor, NestedTensor]:
    name = "scaled_dot_product_attention()"
    shapes = f"got shapes {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
    if not (
        isinstance(q, NestedTensor) and isinstance(k, NestedTensor) and isinstance(v, NestedTensor)
    ):
        raise ValueError(f"{name}: query, key and value must be all jagged or all dense, {shapes}")
    if mask is not None:
        raise ValueError(f"{name}: jagged tensors take no `attn_mask`")
    if not (q.dtype == k.dtype == v.dtype or torch.is_autocast_enabled("xla")):
        raise ValueError(f"{name}: needs one dtype, got {q.dtype}, {k.dtype} and {v.dtype}")
    if not q.device == k.device == v.device:
        raise ValueError(f"{name}: needs one device, got {q.device}, {k.device} and {v.device}")
    if len({(x.dim(), ragged_dim(x)) for x in (q, k, v)}) > 1 or _from_end(q) == -1:
        raise ValueError(f"{name}: needs the same ragged dim in each, and not the last, {shapes}")
    if not q.size(0) == k.size(0) == v.size(0) or _total(k) != _total(v):
        raise RuntimeError(
            f"{name}: needs as many rows in each, and a value for each key, {shapes}"
        )
    return q, k, v


def _from_end(x: NestedTensor) -> int:
    """The ragged dim, as a negative number."""
    return ragged_dim(x) - x.dim()


def _total(x: NestedTensor) -> int:
    return stored_values(x).size(ragged_dim(x) - 1)


def _has_matrix_per_row(dense: torch.Tensor, x: NestedTensor) -> bool:
    if dense.dim() != x.dim() or dense.size(0) not in (1, x.size(0)):
        return False
    return _from_end(x) >= -2 or dense.size(ragged_dim(x)) == 1


def _width(x: NestedTensor) -> int:
    """Room for the longest row. Padding to the total would make attention cubic in the batch."""
    if known_longest(x) is not None:
        return int(known_longest(x))
    if _total(x) <= _LEAST_WIDTH or not x.size(0):
        return _total(x)
    lengths = x.offsets().cpu().diff() if x.lengths() is None else x.lengths().cpu()
    longest = max(int(lengths.max()), _LEAST_WIDTH)
    return min(1 << (longest - 1).bit_length(), _total(x))


def _padded(x: NestedTensor, width: int) -> torch.Tensor:
    padded = _to_padded(rows_first(x), x.offsets(), 0, lengths=x.lengths(), max_length=width)
    return moved(padded, 1, ragged_dim(x))


def _unpadded(padded: torch.Tensor, x: NestedTensor) -> NestedTensor:
    """`padded` in the rows of `x`."""
    padded = moved(padded, ragged_dim(x), 1)
    values = _from_padded(padded, x.offsets(), lengths=x.lengths(), total_length=_total(x))
    return like(x, moved(values, 0, ragged_dim(x) - 1))
