"""Attention."""

import math

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from xla_ops._jit import jitted
from xla_ops._promotion import widen
from xla_ops._reductions import softmax


@jitted
def scaled_dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    is_causal: bool = False,
    scale: ArrayLike | None = None,
) -> Array:
    """`softmax(query @ key.mT * scale + mask) @ value`. A row that is all masked gives zeros.

    As in torch, the heads come before the positions; `jax.nn.dot_product_attention` has them after.

    Args:
        query: `(..., heads, queries, features)`.
        key: `(..., heads, keys, features)`. With fewer heads, each serves a group of the query's.
        value: `(..., heads, keys, any)`, with the heads of `key`.
        mask: Broadcasts to `(..., heads, queries, keys)`. True keeps a score, and a float is added.
        is_causal: Whether query `i` sees only the keys up to `i`.
        scale: One over the square root of the features, by default.

    Returns:
        An array of shape `(..., heads, queries, any)`.

    >>> x, mask = jnp.ones((2, 1)), jnp.array([[True, False], [False, False]])
    >>> scaled_dot_product_attention(x, x, x, mask).tolist()
    [[1.0], [0.0]]
    """
    (query, key, value), dtype = widen(query, key, value, inexact=True)
    if min(query.ndim, key.ndim, value.ndim) < 2 or (
        (query.shape[-1], value.shape[-2]) != (key.shape[-1], key.shape[-2])
    ):
        raise ValueError(
            "scaled_dot_product_attention needs a key with the features of the query and the "
            f"length of the value, got shapes {query.shape}, {key.shape} and {value.shape}"
        )
    if min(query.ndim, key.ndim) > 2 and 1 < key.shape[-3] < query.shape[-3]:
        key, value = (jnp.repeat(x, query.shape[-3] // key.shape[-3], -3) for x in (key, value))
    scale = 1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else scale
    scores = query @ key.mT * jnp.asarray(scale, query.dtype)
    if mask is not None:
        mask = jnp.asarray(mask)
        is_bool = mask.dtype == jnp.bool_
        scores = jnp.where(mask, scores, -jnp.inf) if is_bool else scores + mask.astype(key.dtype)
    if is_causal:
        scores = jnp.where(jnp.tril(jnp.ones(scores.shape[-2:], bool)), scores, -jnp.inf)
    blind = (scores == -jnp.inf).all(-1, keepdims=True)
    weights = jnp.where(blind, 0, softmax(jnp.where(blind, 0, scores), -1))
    return (weights @ value).astype(dtype)
