"""One step of an optimizer for one parameter, as the CPU takes it.

A rule maps the parameter, its gradient and its state to the new parameter and state. Its settings
are arrays, so that a schedule does not recompile. Those near 1 come as their distance from 1 or as
their logarithm, which the caller works out in float64: in float32, `1 - 0.999` is off by 1e-5.

The CPU's fused kernels round a 16-bit result once, and its loops after each op. `r` marks those
places. A loop also rounds a number that it adds, or that is the `alpha` of an addition.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xla_ops._promotion import accumulator

Rule = Callable[..., Sequence[Array]]
Rounding = Callable[[Array], Array]


def adam(
    r: Rounding,
    param: Array,
    grad: Array,
    mean: Array,
    square: Array,
    peak: Array | None = None,
    *,
    lr: Array,
    weight_decay: Array,
    eps: Array,
    rate1: Array,
    rate2: Array,
    beta2: Array,
    bias1: Array,
    bias2: Array,
    decoupled: bool,
) -> list[Array]:
    """Adam, or with `decoupled` AdamW. `peak` is AMSGrad's state.

    A rate is `1 - beta`, and a bias `1 - beta ** step`.
    """
    param, grad = _decay(r, param, grad, lr, weight_decay, decoupled)
    mean, square = _mean(r, mean, grad, rate1), _mean_square(r, square, grad, beta2, rate2)
    squares = [square] if peak is None else [square, _maximum(peak, square)]
    spread = r(r(r(jnp.sqrt(squares[-1])) / jnp.sqrt(bias2)) + r(eps))
    return [param - lr / bias1 * mean / spread, mean, *squares]


def adam_by_count(
    *arrays: Any, step: Array, log_beta1: Array, log_beta2: Array, **settings: Any
) -> list[Array]:
    """Adam, where only the device knows the count of steps."""
    bias1, bias2 = -jnp.expm1(step * log_beta1), -jnp.expm1(step * log_beta2)
    return adam(*arrays, bias1=bias1, bias2=bias2, **settings)


def sgd(
    r: Rounding,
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
    grad = _decayed(r, grad, param, weight_decay)
    if velocity is None:
        return [param - r(lr) * grad]
    velocity = grad if is_first_step else r(r(momentum * velocity) + r(undamped) * grad)
    return [param - r(lr) * (r(grad + r(momentum) * velocity) if nesterov else velocity), velocity]


def adagrad(
    r: Rounding,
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
    grad = _decayed(r, grad, param, weight_decay)
    total = r(total + grad * grad)
    return [param - lr / (1 + (step - 1) * lr_decay) * grad / _spread(r, total, eps), total]


def rmsprop(
    r: Rounding,
    param: Array,
    grad: Array,
    square: Array,
    *others: Array,
    lr: Array,
    weight_decay: Array,
    eps: Array,
    alpha: Array,
    rate: Array,
    momentum: Array,
    centered: bool,
) -> list[Array]:
    """`others` are the gradient's mean if `centered`, and then the velocity if there is one."""
    grad = _decayed(r, grad, param, weight_decay)
    square = _mean_square(r, square, grad, alpha, rate)
    means = [_mean(r, others[0], grad, rate)] if centered else []
    spread = _spread(r, r(square - means[0] * means[0]) if centered else square, eps)
    if len(others) == len(means):
        return [param - lr * grad / spread, square, *means]
    velocity = r(r(momentum * others[-1]) + grad / spread)
    return [param - r(lr) * velocity, square, *means, velocity]


def adadelta(
    r: Rounding,
    param: Array,
    grad: Array,
    square: Array,
    moved: Array,
    *,
    lr: Array,
    weight_decay: Array,
    eps: Array,
    rho: Array,
    rate: Array,
) -> list[Array]:
    grad = _decayed(r, grad, param, weight_decay)
    square = _mean_square(r, square, grad, rho, rate)
    delta = r(r(r(jnp.sqrt(r(moved + r(eps)))) / r(jnp.sqrt(r(square + r(eps))))) * grad)
    return [param - r(lr) * delta, square, _mean_square(r, moved, delta, rho, rate)]


def adamax(
    r: Rounding,
    param: Array,
    grad: Array,
    mean: Array,
    peak: Array,
    *,
    lr: Array,
    weight_decay: Array,
    eps: Array,
    rate1: Array,
    beta2: Array,
    bias1: Array,
) -> list[Array]:
    grad = _decayed(r, grad, param, weight_decay)
    mean, peak = _mean(r, mean, grad, rate1), _maximum(r(beta2 * peak), r(jnp.abs(grad) + r(eps)))
    return [param - lr / bias1 * mean / peak, mean, peak]


def nadam(
    r: Rounding,
    param: Array,
    grad: Array,
    mean: Array,
    square: Array,
    *,
    lr: Array,
    weight_decay: Array,
    eps: Array,
    rate1: Array,
    rate2: Array,
    beta2: Array,
    bias2: Array,
    grad_share: Array,
    mean_share: Array,
    decoupled: bool,
) -> list[Array]:
    param, grad = _decay(r, param, grad, lr, weight_decay, decoupled)
    mean, square = _mean(r, mean, grad, rate1), _mean_square(r, square, grad, beta2, rate2)
    spread = _spread(r, r(square / bias2), eps)
    param = r(param - lr * grad_share * grad / spread)
    return [param - lr * mean_share * mean / spread, mean, square]


def radam(
    r: Rounding,
    param: Array,
    grad: Array,
    mean: Array,
    square: Array,
    *,
    lr: Array,
    weight_decay: Array,
    eps: Array,
    rate1: Array,
    rate2: Array,
    beta2: Array,
    bias1: Array,
    bias2: Array,
    rectifier: Array,
    decoupled: bool,
) -> list[Array]:
    """`rectifier` is 0 in the first steps, which ignore the mean square."""
    param, grad = _decay(r, param, grad, lr, weight_decay, decoupled)
    mean, square = _mean(r, mean, grad, rate1), _mean_square(r, square, grad, beta2, rate2)
    plain = r(r(mean / bias1) * lr)
    adapted = r(r(plain * r(r(1 / _spread(r, square, eps)) * jnp.sqrt(bias2))) * rectifier)
    return [param - jnp.where(rectifier == 0, plain, adapted), mean, square]


# Jitted, so that the parameters of one shape are traced once between them.
@functools.partial(jax.jit, static_argnames=("rule", "options", "maximize", "fused"))
def take_step(
    rule: Rule,
    arrays: Sequence[Array],
    settings: dict[str, Array],
    options: tuple[tuple[str, Any], ...],
    maximize: bool,
    fused: bool,
) -> list[Array]:
    """The new `arrays`: a parameter, its gradient and its state.

    Beside the rule's own settings there may be `grad_scale`, which divides the gradient, and
    `found_inf`, which skips the step if it is 1.
    """
    wide = accumulator(arrays[0].dtype)
    r = functools.partial(rounded, dtype=wide if fused else arrays[0].dtype)
    settings = {name: value.astype(wide).reshape(()) for name, value in settings.items()}
    scale, found_inf = settings.pop("grad_scale", None), settings.pop("found_inf", None)
    param, grad, *state = (array.astype(wide) for array in arrays)
    if scale is not None:
        grad = grad / scale
    param, *state = rule(r, param, -grad if maximize else grad, *state, **settings, **dict(options))
    results = [x.astype(old.dtype) for x, old in zip((param, grad, *state), arrays, strict=True)]
    if found_inf is None:
        return results
    return [jnp.where(found_inf == 1, old, x) for x, old in zip(results, arrays, strict=True)]


def rounded(x: Array, dtype: np.dtype) -> Array:
    """The nearest values of `dtype`, in that of `x`. XLA may drop a cast there and back."""
    if dtype == x.dtype:
        return x
    info = jnp.finfo(dtype)
    normal = lax.reduce_precision(x, info.nexp, info.nmant)
    if dtype != np.float16:
        return normal
    # `reduce_precision` would flush these, and the mean square of a gradient is often among them.
    gap = float(info.smallest_subnormal)
    return jnp.where(jnp.abs(x) < float(info.tiny), jnp.rint(x * (1 / gap)) * gap, normal)


def _decay(
    r: Rounding, param: Array, grad: Array, lr: Array, weight_decay: Array, decoupled: bool
) -> tuple[Array, Array]:
    if decoupled:
        return r(param * (1 - lr * weight_decay)), grad
    return param, _decayed(r, grad, param, weight_decay)


def _decayed(r: Rounding, grad: Array, param: Array, weight_decay: Array) -> Array:
    return jnp.where(weight_decay == 0, grad, r(grad + r(weight_decay) * param))


def _mean(r: Rounding, mean: Array, grad: Array, rate: Array) -> Array:
    gap = grad - mean
    return r(jnp.where(rate < 0.5, mean + rate * gap, grad - (1 - rate) * gap))


def _mean_square(r: Rounding, square: Array, grad: Array, kept: Array, rate: Array) -> Array:
    return r(r(kept * square) + rate * grad * grad)


def _spread(r: Rounding, square: Array, eps: Array) -> Array:
    return r(r(jnp.sqrt(square)) + r(eps))


def _maximum(old: Array, new: Array) -> Array:
    return jnp.where((old > new) | (old != old), old, new)
