"""Activations. NaN passes through each, and the derivatives at the bounds are torch's."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from xla_ops._arithmetic import log1p_of_decay
from xla_ops._derivatives import with_derivative_of
from xla_ops._dtypes import saturating_cast
from xla_ops._jit import jitted
from xla_ops._promotion import widen

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805
GELU_SCALE, GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


@jitted
def relu(x: ArrayLike) -> Array:
    """`max(x, 0)`. The derivative is 0 at 0, and 1 at NaN.

    Args:
        x: The input.

    Returns:
        An array in the shape of `x`.

    >>> relu(jnp.array([-1.0, jnp.nan, jnp.inf])).tolist()
    [0.0, nan, inf]
    """
    x = jnp.asarray(x)
    return jnp.where(x <= 0, jnp.zeros_like(x), x)


@jitted
def threshold(x: ArrayLike, threshold: ArrayLike, value: ArrayLike) -> Array:
    """`value` where `x <= threshold`, and `x` elsewhere.

    Args:
        x: The input.
        threshold: The largest value that is replaced.
        value: What replaces it.

    Returns:
        An array in the shape of `x`.

    >>> threshold(jnp.array([1.0, 2.0, jnp.nan]), 1.0, -5.0).tolist()
    [-5.0, 2.0, nan]
    """
    (x,), dtype = widen(x)
    return jnp.where(x <= _like(x, threshold), _like(x, value), x).astype(dtype)


@jitted
def hardtanh(x: ArrayLike, min_val: ArrayLike = -1, max_val: ArrayLike = 1) -> Array:
    """`x` held within the bounds. Unlike `clamp`, it has a derivative of 0 on them.

    Args:
        x: The input.
        min_val: The lower bound.
        max_val: The upper bound.

    Returns:
        An array in the shape of `x`.

    >>> hardtanh(jnp.array([-jnp.inf, 7.0, jnp.nan]), 0, 6).tolist()
    [0.0, 6.0, nan]
    """
    (x,), dtype = widen(x)
    low, high = saturating_cast(min_val, x.dtype), saturating_cast(max_val, x.dtype)
    raised = jnp.where(x <= low, low, x)
    return jnp.where(raised >= high, high, raised).astype(dtype)


@jitted
def leaky_relu(x: ArrayLike, negative_slope: ArrayLike = 0.01) -> Array:
    """`x` where it is positive, and `x * negative_slope` elsewhere.

    Args:
        x: The input.
        negative_slope: The factor on negative input.

    Returns:
        An array in the shape of `x`.

    >>> leaky_relu(jnp.array([-4.0, 2.0]), 0.25).tolist()
    [-1.0, 2.0]
    """
    (x,), dtype = widen(x, inexact=True)
    return jnp.where(x > 0, x, x * _like(x, negative_slope)).astype(dtype)


@jitted
def hardsigmoid(x: ArrayLike) -> Array:
    """`hardtanh(x + 3, 0, 6) / 6`. The derivative is 0 at ±3 and at NaN.

    Args:
        x: The input.

    Returns:
        An array in the shape of `x`.

    >>> hardsigmoid(jnp.array([-jnp.inf, 0.0, 3.0])).tolist()
    [0.0, 0.5, 1.0]
    """
    (x,), dtype = widen(x, inexact=True)
    slope = jnp.where((x > -3) & (x < 3), x, 0) / 6
    return with_derivative_of(slope, hardtanh(x + 3, 0, 6) / 6).astype(dtype)


@jitted
def hardswish(x: ArrayLike) -> Array:
    """`x * hardsigmoid(x)`. The derivative is 0 at -3 and 1 at 3.

    Args:
        x: The input.

    Returns:
        An array in the shape of `x`.

    >>> hardswish(jnp.array([-3.0, 3.0, jnp.inf])).tolist()
    [-0.0, 3.0, inf]
    """
    (x,), dtype = widen(x, inexact=True)
    return _hardswish(x).astype(dtype)


@jitted
def elu(
    x: ArrayLike, alpha: ArrayLike = 1.0, *, scale: ArrayLike = 1.0, input_scale: ArrayLike = 1.0
) -> Array:
    """`scale * x` where `x` is positive, and else `scale * alpha * expm1(input_scale * x)`.

    Args:
        x: The input.
        alpha: The size of the negative part.
        scale: A factor on the result.
        input_scale: A factor on negative input.

    Returns:
        An array in the shape of `x`.

    >>> round(float(jax.grad(elu)(-6.0)), 4)
    0.0025
    """
    (x,), dtype = widen(x, inexact=True)
    alpha, scale, input_scale = (_like(x, scalar) for scalar in (alpha, scale, input_scale))
    # The branch that is not taken must stay finite, or its derivative would leak NaN.
    exponent = jnp.where(x <= 0, x, 0) * input_scale
    decay = with_derivative_of(jnp.exp(exponent), _expm1(x * input_scale))
    return jnp.where(x <= 0, decay * (alpha * scale), x * scale).astype(dtype)


def celu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Array:
    """`elu` with a continuous derivative: `alpha * expm1(x / alpha)` below 0.

    Args:
        x: The input.
        alpha: The size of the negative part.

    Returns:
        An array in the shape of `x`.

    >>> celu(jnp.array([-jnp.inf, 1.0]), 2.0).tolist()
    [-2.0, 1.0]
    """
    return elu(x, alpha, input_scale=1 / alpha)


@jitted
def selu(x: ArrayLike) -> Array:
    """`elu` with the self-normalising constants.

    Args:
        x: The input.

    Returns:
        An array in the shape of `x`.

    >>> round(float(selu(-jnp.inf)), 4)
    -1.7581
    """
    return elu(x, SELU_ALPHA, scale=SELU_SCALE)


@jitted
def softshrink(x: ArrayLike, lambd: ArrayLike = 0.5) -> Array:
    """`x` moved towards 0 by `lambd`, and no further.

    Args:
        x: The input.
        lambd: How far to move.

    Returns:
        An array in the shape of `x`.

    >>> softshrink(jnp.array([2.0, 0.25, jnp.nan])).tolist()
    [1.5, 0.0, nan]
    """
    (x,), dtype = widen(x, inexact=True)
    lambd = _like(x, lambd)
    shrunk = jnp.where(x > 0, x - lambd, x + lambd)
    return jnp.where(jnp.abs(x) <= lambd, 0, shrunk).astype(dtype)


@jitted
def log_sigmoid(x: ArrayLike) -> Array:
    """`log(1 / (1 + exp(-x)))`, right at both infinities.

    Args:
        x: The input.

    Returns:
        An array in the shape of `x`.

    >>> log_sigmoid(jnp.array([-jnp.inf, jnp.inf])).tolist()
    [-inf, 0.0]
    """
    (x,), dtype = widen(x, inexact=True)
    return _log_sigmoid(x).astype(dtype)


@jitted
def gelu(x: ArrayLike, *, approximate: bool = False) -> Array:
    """`x` times the normal distribution function at `x`, or its tanh approximation.

    Args:
        x: The input.
        approximate: Whether to use tanh. It is a bool, where torch takes "tanh".

    Returns:
        An array in the shape of `x`.

    >>> gelu(jnp.array([-1e30, -jnp.inf])).tolist()
    [-0.0, nan]
    """
    (x,), dtype = widen(x, inexact=True)
    return (0.5 * x * (1 + _gelu_gate(x, approximate))).astype(dtype)


def gelu_slope(x: Array, approximate: bool) -> Array:
    """The derivative of `gelu` by the CPU's formula, which is NaN where that overflows."""
    gate = _gelu_gate(x, approximate)
    if approximate:
        steepness = (1 - gate * gate) * (GELU_SCALE * (1 + 3 * GELU_CUBIC * (x * x)))
    else:
        steepness = GELU_SCALE * jnp.exp(-0.5 * x * x)
    return 0.5 * (1 + gate + x * steepness)


def _gelu_gate(x: Array, approximate: bool) -> Array:
    if approximate:
        gate = jnp.tanh(GELU_SCALE * (x + GELU_CUBIC * x * x * x))
    else:
        gate = lax.erf(x * math.sqrt(0.5))
    # XLA's erf and tanh can level off just short of ±1, which a large `x` would magnify.
    return jnp.where(x < -9, -1, jnp.where(x > 9, 1, gate))


def _like(x: Array, scalar: ArrayLike) -> Array:
    return jnp.asarray(scalar, x.dtype)


def _expm1(x: Array) -> Array:
    """In float32 this takes one transcendental, where XLA's `expm1` takes two."""
    if x.dtype != jnp.float32:
        return jnp.expm1(x)
    series = x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x / 720)))))
    return jnp.where(jnp.abs(x) < 1 / 4, series, jnp.exp(x) - 1)


@jax.custom_jvp
def _hardswish(x: Array) -> Array:
    return x * hardtanh(x + 3, 0, 6) / 6


@_hardswish.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    slope = jnp.where((x > -3) & (x < 3), x / 3 + 0.5, 1)
    return _hardswish(x), jnp.where(x <= -3, 0, dx * slope)


@jax.custom_jvp
def _log_sigmoid(x: Array) -> Array:
    return jnp.where(x < 0, x, 0) - log1p_of_decay(jnp.abs(x))


_log_sigmoid.defjvps(lambda dx, _, x: dx / (1 + jnp.exp(x)))
