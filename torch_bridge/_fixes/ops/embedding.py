"""Embeddings, and bags of them."""

from typing import Any

import jax.numpy as jnp
import torch
import torch.nn.functional as F
from jax import Array

import xla_ops
from torch_bridge._dispatch.dtypes import FLOATS
from torch_bridge._dispatch.examples import longs
from torch_bridge._dispatch.fix import Fix
from torch_bridge._fixes.arguments import aten
from xla_ops.internal import Bags, Mode, bags_backward, general_norm, reduce_bags

# By the number that aten gives each.
_MODES: tuple[Mode, ...] = ("sum", "mean", "max")


def _sparse_gradient(x: torch.Tensor) -> torch.Tensor:
    table = x.detach().requires_grad_()
    rows = F.embedding(longs(x, 3, 0, 3), table, sparse=True)
    return torch.autograd.grad(rows.sum(), table)[0].to_dense()


embedding = Fix(
    "embedding", "backward fails with `sparse=True`", dtypes=FLOATS, example=_sparse_gradient
)


@embedding.wrap(aten.embedding_sparse_backward.default, key="AutogradXLA")
def _embedding_sparse_backward(*values: Any) -> torch.Tensor:
    """XLA has no sparse tensors."""
    return aten.embedding_dense_backward(*values)


embedding_bag = Fix(
    "embedding_bag",
    "`max` starts from 0; a NaN row spoils other bags",
    on_host=True,
    dtypes=FLOATS,
    example=lambda x: [
        F.embedding_bag(longs(x, 1, 2, 3, 0), x, longs(x, 0, 1, 3, 3), mode=mode) for mode in _MODES
    ],
)


@embedding_bag.lower(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def _embedding_bag(
    weight: Array,
    indices: Array,
    offsets: Array,
    _scale_grad_by_freq: bool,
    mode: int,
    _sparse: bool,
    per_sample_weights: Array | None,
    include_last_offset: bool,
    padding_idx: Array,
) -> tuple[Array, ...]:
    output, *saved = reduce_bags(
        weight, indices, offsets, _MODES[mode], per_sample_weights, include_last_offset, padding_idx
    )
    return output, *(part.astype(jnp.promote_types(indices.dtype, offsets.dtype)) for part in saved)


def _is_unscaled(scale_grad_by_freq: bool) -> bool:
    return not scale_grad_by_freq


@embedding_bag.lower(aten._embedding_bag_backward.default, when=_is_unscaled)
def _embedding_bag_backward(
    grad: Array,
    indices: Array,
    _offsets: Array,
    offset2bag: Array,
    bag_size: Array,
    maximum_indices: Array,
    num_weights: int,
    _scale_grad_by_freq: bool,
    mode: int,
    _sparse: bool,
    per_sample_weights: Array | None,
    padding_idx: Array,
) -> Array:
    bags = Bags(grad, offset2bag, bag_size, maximum_indices)
    return bags_backward(
        grad, indices, bags, num_weights, _MODES[mode], per_sample_weights, padding_idx
    )


@embedding_bag.lower(aten._embedding_bag_per_sample_weights_backward.default)
def _per_sample_weights_backward(
    grad: Array,
    weight: Array,
    indices: Array,
    _offsets: Array,
    offset2bag: Array,
    _mode: int,
    padding_idx: Array,
) -> Array:
    shares = grad.at[offset2bag].get(mode="fill", fill_value=0)
    return jnp.where(indices == padding_idx, 0, xla_ops.sum(shares * weight[indices], 1))


@embedding_bag.lower(aten.embedding_renorm.default)
def _embedding_renorm(
    self: Array, indices: Array, max_norm: Array, norm_type: Array | float
) -> Array:
    rows = self[indices]
    if isinstance(norm_type, Array):
        norms = general_norm(rows.astype(max_norm.dtype), norm_type).astype(rows.dtype)
    else:
        norms = xla_ops.vector_norm(rows, norm_type, -1, keepdims=True)
    norms = norms.astype(max_norm.dtype)
    scaled = jnp.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows)
    return self.at[indices].set(scaled.astype(self.dtype))
