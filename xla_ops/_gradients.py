"""Clipping and unscaling all the gradients of a model, and the scale's own update.

Each function takes a list of arrays and a list of numbers, and gives the new arrays first.
What is done for each gradient is jitted, so that those of one shape are traced once between them.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from xla_ops._norms import vector_norm
from xla_ops._optimizers import rounded
from xla_ops._promotion import accumulator

Arrays = Sequence[Array]
# The reciprocal of a larger float32 is subnormal, which the device takes for 0.
LARGEST_INVERTIBLE = 2.0**126


def clip_by_norm(grads: Arrays, numbers: Arrays, order: float) -> list[Array]:
    """The gradients, scaled to a norm of at most the one number, and then the norm that they had.

    As in torch_xla's function, a NaN norm leaves them as they are.
    """
    norm = _norm(jnp.stack([_norm(grad, order) for grad in grads]), order)
    wide, r = accumulator(norm.dtype), functools.partial(rounded, dtype=norm.dtype)
    limit = rounded(numbers[0].astype(accumulator(grads[0].dtype)), grads[0].dtype).astype(wide)
    ratio = r(limit / r(norm.astype(wide) + r(jnp.asarray(1e-6, wide))))
    factor = jnp.where(ratio < 1, ratio, 1)
    return [*(_scaled(grad, factor) for grad in grads), norm]


def clip_by_value(grads: Arrays, numbers: Arrays) -> list[Array]:
    return [_clamped(grad, *numbers) for grad in grads]


def scale(arrays: Arrays, _numbers: Arrays, dtype: np.dtype) -> list[Array]:
    """A loss, or its gradient, times the scale."""
    loss, factor = arrays
    return [(loss * factor.reshape(())).astype(dtype)]


def unscale(arrays: Arrays, _numbers: Arrays) -> list[Array]:
    """The gradients over the scale, which follows them, and then `found_inf`."""
    grads, scale = arrays[:-1], arrays[-1].reshape(())
    rest = jnp.where(scale > LARGEST_INVERTIBLE, 0.25, 1).astype(scale.dtype)
    inverse = 1 / (scale * rest)
    return [*(_scaled(grad, inverse, rest) for grad in grads), *found_inf(grads, ())]


def found_inf(grads: Arrays, _numbers: Arrays) -> list[Array]:
    """1 if some gradient is not finite, or else 0."""
    return [(~jnp.stack([_is_finite(grad) for grad in grads]).all()).astype(jnp.float32)]


def update_scale(arrays: Arrays, factors: Arrays, interval: int) -> list[Array]:
    """The next scale, and the number of steps since it changed."""
    (scale, successes, found_inf), (growth, backoff) = arrays, factors
    overflowed, successes = found_inf.reshape(()) != 0, successes + 1
    is_due, grown = successes.reshape(()) == interval, scale * growth
    kept = jnp.where(is_due & jnp.isfinite(grown), grown, scale)
    return [
        jnp.where(overflowed, scale * backoff, kept).astype(scale.dtype),
        jnp.where(overflowed | is_due, 0, successes),
    ]


@functools.partial(jax.jit, static_argnames="order")
def _norm(x: Array, order: float) -> Array:
    return rounded(vector_norm(x.astype(accumulator(x.dtype)), order), x.dtype).astype(x.dtype)


@jax.jit
def _scaled(grad: Array, *factors: Array) -> Array:
    wide = grad.astype(accumulator(grad.dtype))
    for factor in factors:
        wide = wide * factor.astype(wide.dtype)
    return wide.astype(grad.dtype)


@jax.jit
def _clamped(grad: Array, limit: Array) -> Array:
    limit = limit.astype(grad.dtype)
    raised = jnp.where(grad < -limit, -limit, grad)
    return jnp.where(raised > limit, limit, raised)


@jax.jit
def _is_finite(grad: Array) -> Array:
    return jnp.isfinite(grad).all()
