"""One step of an optimizer for one parameter, as the CPU's fused kernels take it.

A rule maps the parameter, its gradient and its state to the new parameter and state. Its settings
are arrays, so that a schedule does not recompile. Those near 1 come as their distance from 1 or as
their logarithm, which the caller works out in float64: in float32, `1 - 0.999` is off by 1e-5.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from xla_ops._promotion import accumulator

Rule = Callable[..., Sequence[Array]]


def adam(
    param: Array,
    grad: Array,
    mean: Array,
    square: Array,
    peak: Array | None = None,
    *,
    step: Array,
    lr: Array,
    weight_decay: Array,
    eps: Array,
    rate1: Array,
    rate2: Array,
    beta2: Array,
    log_beta1: Array,
    log_beta2: Array,
    decoupled: bool,
) -> list[Array]:
    """Adam, or with `decoupled` AdamW. A rate is `1 - beta`, and `peak` is AMSGrad's state."""
    if decoupled:
        param = param * (1 - lr * weight_decay)
    else:
        grad = _decayed(grad, param, weight_decay)
    mean = jnp.where(rate1 < 0.5, mean + rate1 * (grad - mean), grad - (1 - rate1) * (grad - mean))
    square = beta2 * square + rate2 * grad * grad
    squares = [square] if peak is None else [square, jnp.where(peak > square, peak, square)]
    spread = jnp.sqrt(squares[-1]) / jnp.sqrt(-jnp.expm1(step * log_beta2)) + eps
    return [param + lr / jnp.expm1(step * log_beta1) * mean / spread, mean, *squares]


def sgd(
    param: Array,
    grad: Array,
    velocity: Array | None = None,
    *,
    lr: Array,
    weight_decay: Array,
    momentum: Array,
    undamped: Array,
    nesterov: bool,
    is_first_step: bool,
) -> list[Array]:
    """Gradient descent. `undamped` is `1 - dampening`."""
    grad = _decayed(grad, param, weight_decay)
    if velocity is None:
        return [param - lr * grad]
    velocity = grad if is_first_step else momentum * velocity + undamped * grad
    return [param - lr * (grad + momentum * velocity if nesterov else velocity), velocity]


def adagrad(
    param: Array,
    grad: Array,
    total: Array,
    *,
    step: Array,
    lr: Array,
    lr_decay: Array,
    weight_decay: Array,
    eps: Array,
) -> list[Array]:
    grad = _decayed(grad, param, weight_decay)
    total = total + grad * grad
    return [param - lr / (1 + (step - 1) * lr_decay) * grad / (jnp.sqrt(total) + eps), total]


# Jitted, so that the parameters of one shape are traced once between them.
@functools.partial(jax.jit, static_argnames=("rule", "options", "maximize"))
def take_step(
    rule: Rule,
    arrays: Sequence[Array],
    settings: dict[str, Array],
    options: tuple[tuple[str, Any], ...],
    maximize: bool,
) -> list[Array]:
    """The new `arrays`: a parameter, its gradient and its state.

    Beside the rule's own settings there may be `grad_scale`, which divides the gradient, and
    `found_inf`, which skips the step if it is 1.
    """
    wide = accumulator(arrays[0].dtype)
    settings = {name: value.astype(wide).reshape(()) for name, value in settings.items()}
    scale, found_inf = settings.pop("grad_scale", None), settings.pop("found_inf", None)
    param, grad, *state = (array.astype(wide) for array in arrays)
    if scale is not None:
        grad = grad / scale
    param, *state = rule(param, -grad if maximize else grad, *state, **settings, **dict(options))
    results = [x.astype(old.dtype) for x, old in zip((param, grad, *state), arrays, strict=True)]
    if found_inf is None:
        return results
    return [jnp.where(found_inf == 1, old, x) for x, old in zip(results, arrays, strict=True)]


def _decayed(grad: Array, param: Array, weight_decay: Array) -> Array:
    return jnp.where(weight_decay == 0, grad, grad + weight_decay * param)
