"""Losses."""

from typing import Literal

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from xla_ops._axes import positions
from xla_ops._jit import jitted, jitted_converting
from xla_ops._promotion import is_exact, widen
from xla_ops._reductions import log_softmax

Reduction = Literal["none", "mean", "sum"]


@jitted_converting(list | tuple, "target")
def nll_loss(
    log_probs: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
) -> Array:
    """The negated, weighted `log_probs` of the `target` classes, which lie along axis 1.

    Only the targets' own elements are read, so NaN and -inf elsewhere change nothing. A target
    that is out of range counts as a loss of 0.

    Args:
        log_probs: Log-probabilities, with the classes along axis 1, or along the only axis.
        target: The class numbers.
        weight: A factor for each class.
        ignore_index: The class number of the examples to leave out.
        reduction: "none", "sum" or "mean".

    Returns:
        The losses, or their sum or mean.

    >>> float(nll_loss(jnp.array([[jnp.nan, -0.5], [-jnp.inf, -1.0]]), jnp.array([1, -100])))
    0.5
    """
    return weighted_nll_loss(log_probs, target, weight, ignore_index, reduction)[0]


@jitted_converting(list | tuple, "target")
def cross_entropy(
    logits: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
) -> Array:
    """`nll_loss` of `log_softmax(logits)`. An ignored label adds nothing, even to the mean's count.

    Args:
        logits: Scores, with the classes along axis 1, or along the only axis.
        target: Class numbers, or probabilities in the shape of `logits`.
        weight: A factor for each class.
        ignore_index: The class number of the examples to leave out.
        reduction: "none", "sum" or "mean". If every label is ignored, the mean is NaN.
        label_smoothing: The share of each target that is spread over all classes.

    Returns:
        A loss for each example, or their sum or mean.

    >>> float(cross_entropy(jnp.array([[0.0, -jnp.inf], [1.0, 2.0]]), jnp.array([0, -100])))
    0.0
    """
    (x,), dtype = widen(logits, inexact=True)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, got {label_smoothing}")
    target, axis = jnp.asarray(target), min(x.ndim - 1, 1)
    log_probs = weighted = log_softmax(x, axis)
    if weight is not None:
        weighted *= lax.broadcast_in_dim(jnp.asarray(weight, x.dtype), x.shape, [axis])
    if not is_exact(target.dtype) and target.shape == x.shape:
        shares = target.astype(x.dtype) * (1 - label_smoothing) + label_smoothing / x.shape[axis]
        losses = -(weighted * shares).sum(axis)
        return reduce_losses(losses, reduction, float(losses.size)).astype(dtype)
    loss, total = weighted_nll_loss(log_probs, target, weight, ignore_index, reduction)
    if label_smoothing:
        spread = jnp.where(target != ignore_index, -weighted.mean(axis), 0)
        spread = reduce_losses(spread, reduction, total)
        loss = (1 - label_smoothing) * loss + label_smoothing * spread
    return loss.astype(dtype)


@jitted
def smooth_l1_loss(
    x: ArrayLike, target: ArrayLike, *, beta: ArrayLike = 1.0, reduction: Reduction = "mean"
) -> Array:
    """Half the squared error over `beta` where the error is below `beta`, and linear beyond.

    Args:
        x: The input.
        target: The values wanted. They broadcast with `x`.
        beta: The error at which the loss turns linear.
        reduction: "none", "sum" or "mean".

    Returns:
        The losses, or their sum or mean.

    >>> float(smooth_l1_loss(jnp.array([6e4, 6e4], jnp.float16), 0.0))
    60000.0
    """
    (x, target), dtype = widen(x, target, inexact=True)
    beta, error = jnp.asarray(beta, x.dtype), x - target
    linear = jnp.abs(error) >= beta
    inner = jnp.where(linear, 0, error)
    losses = jnp.where(
        linear, error * jnp.sign(error) - beta / 2, inner * inner / jnp.where(linear, 1, 2 * beta)
    )
    return reduce_losses(losses, reduction, float(losses.size)).astype(dtype)


def weighted_nll_loss(
    log_probs: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None,
    ignore_index: int,
    reduction: Reduction,
) -> tuple[Array, Array]:
    """`nll_loss`, and the total weight of the targets that count."""
    (x,), dtype = widen(log_probs, inexact=True)
    target, axis = jnp.asarray(target), min(x.ndim - 1, 1)
    if not is_exact(target.dtype):
        raise TypeError(f"nll_loss takes class numbers as its target, got {target.dtype}")
    if x.ndim == 1 and target.shape == (1,):
        target = target[0]
    if not x.ndim or target.shape != x.shape[:axis] + x.shape[axis + 1 :]:
        raise ValueError(
            f"nll_loss got log_probs of shape {x.shape} but a target of {target.shape}"
        )
    target = target.astype(int)
    counts = target != ignore_index
    classes = jnp.clip(target, -1, x.shape[axis]).astype(jnp.int32)
    # A select and a sum, because a TPU gathers slowly and this needs no all-gather when sharded.
    is_target = positions(x, axis) == jnp.expand_dims(classes, axis)
    picked, scale = jnp.where(is_target, x, 0).sum(axis), jnp.ones((), x.dtype)
    if weight is not None:
        weights = lax.broadcast_in_dim(jnp.asarray(weight, x.dtype), x.shape, [axis])
        scale = jnp.where(is_target, weights, 0).sum(axis)
    scale = jnp.where(counts, scale, 0)
    loss = reduce_losses(jnp.where(counts, -picked * scale, 0), reduction, scale.sum())
    return loss.astype(dtype), scale.sum().astype(dtype)


def reduce_losses(losses: Array, reduction: Reduction, count: ArrayLike) -> Array:
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"reduction must be 'none', 'mean' or 'sum', got {reduction!r}")
    if reduction == "none":
        return losses
    return losses.sum() / count if reduction == "mean" else losses.sum()
