"""Embeddings, and bags of them."""

from typing import Any

import jax.numpy as jnp
import torch
import torch.nn.functional as F
from jax import Array

import xla_ops
from torch_bridge._edges import longs
from torch_bridge._kernel import Kernel
from torch_bridge._registry import FLOATS, Fix
from xla_ops._embedding import Bags, Mode, bags_backward, reduce_bags

# By the number that aten gives each.
_MODES: tuple[Mode, ...] = ("sum", "mean", "max")


def _sparse_gradient(x: torch.Tensor) -> torch.Tensor:
    table = x.detach().requires_grad_()
    rows = F.embedding(longs(x, 3, 0, 3), table, sparse=True)
    return torch.autograd.grad(rows.sum(), table)[0].to_dense()


embedding = Fix("embedding", "backward fails with `sparse=True`", FLOATS, _sparse_gradient)


@embedding.around_autograd("embedding_sparse_backward")
def _as_dense(_: Kernel, *arguments: Any) -> torch.Tensor:
    """XLA has no sparse tensors."""
    return torch.ops.aten.embedding_dense_backward(*arguments)


embedding_bag = Fix(
    "embedding_bag",
    "`max` starts from 0; a NaN row spoils other bags; training runs on the host",
    FLOATS,
    lambda x: [
        F.embedding_bag(longs(x, 1, 2, 3, 0), x, longs(x, 0, 1, 3, 3), mode=mode) for mode in _MODES
    ],
)


@embedding_bag.lower("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(
    table: Array,
    indices: Array,
    offsets: Array,
    _by_frequency: bool,
    mode: int,
    _sparse: bool,
    *options: Any,
) -> tuple[Array, ...]:
    output, *saved = reduce_bags(table, indices, offsets, _MODES[mode], *options)
    return output, *(part.astype(jnp.promote_types(indices.dtype, offsets.dtype)) for part in saved)


def _is_unscaled(*values: Any) -> bool:
    scale_grad_by_freq = values[7]
    return not scale_grad_by_freq


@embedding_bag.lower("_embedding_bag_backward", when=_is_unscaled)
def _embedding_bag_backward(
    grad: Array,
    indices: Array,
    _offsets: Array,
    bag_of_index: Array,
    sizes: Array,
    chosen_rows: Array,
    rows: int,
    _by_frequency: bool,
    mode: int,
    _sparse: bool,
    weights: Array | None,
    padding: int,
) -> Array:
    bags = Bags(grad, bag_of_index, sizes, chosen_rows)
    return bags_backward(grad, indices, bags, rows, _MODES[mode], weights, padding)


@embedding_bag.lower("_embedding_bag_per_sample_weights_backward")
def _weights_backward(
    grad: Array,
    table: Array,
    indices: Array,
    _offsets: Array,
    bag_of_index: Array,
    _mode: int,
    padding: int,
) -> Array:
    shares = grad.at[bag_of_index].get(mode="fill", fill_value=0)
    return jnp.where(indices == padding, 0, xla_ops.sum(shares * table[indices], 1))


@embedding_bag.lower("embedding_renorm", static=["norm_type"])
def _renorm(table: Array, indices: Array, max_norm: Array, norm_type: float) -> Array:
    rows = table[indices]
    norms = xla_ops.vector_norm(rows, norm_type, -1, keepdims=True).astype(max_norm.dtype)
    scaled = jnp.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows)
    return table.at[indices].set(scaled.astype(table.dtype))
