"""Backward ops from JAX's derivatives, and corrections to torch's own."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array


def backward_of(fn: Callable[..., Array]) -> Callable[..., Array]:
    """The aten backward op `(grad, x, *options)` of `fn(x, *options)`, from JAX's derivative."""

    def backward(grad: Array, x: Array, *options: Any) -> Array:
        result, pullback = jax.vjp(lambda x: fn(x, *options), x)
        return pullback(jnp.broadcast_to(grad, result.shape).astype(result.dtype))[0]

    return backward


def elementwise_backward(fn: Callable[..., Array], grad: Array, x: Array, *options: Any) -> Array:
    """`backward_of(fn)`, where `grad` may have more dimensions than `x`, as under `jacrev`."""
    return backward_of(fn)(*jnp.broadcast_arrays(grad, x), *options)


def correct_gradients(
    result: torch.Tensor, *corrections: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """`result`, with the gradient of each of its op's inputs passed through a correction."""

    def hook(gradients: tuple[torch.Tensor | None, ...], _: Any) -> tuple[Any, ...]:
        pairs = zip(corrections, gradients, strict=True)
        return tuple(None if gradient is None else correct(gradient) for correct, gradient in pairs)

    if result.grad_fn is not None:
        result.grad_fn.register_hook(hook)
    return result
