"""Special functions of wide floats, where those of `jax.scipy.special` differ from the CPU's.

In JAX 0.10, `digamma` is NaN at 0, and `entr` is -0.0. `polygamma` is wrong in every digit below
-10. In float32 `erfcx(9.2)` is 0, and `log_ndtr` is 9% off near 5. In JAX 0.7, `xlog1py(0, nan)`
is 0.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xla_ops._arithmetic import copysign
from xla_ops._predicates import isnan


def digamma(x: Array) -> Array:
    value = jnp.where(_is_pole(x), jnp.nan, lax.digamma(x))
    return jnp.where(x == 0, copysign(jnp.inf, -x), jnp.where(x == jnp.inf, x, value))


def polygamma(n: Array | int, x: Array) -> Array:
    """A traced `n` is at least 2."""
    if isinstance(n, int) and n == 0:
        return digamma(x)
    if isinstance(n, int) and n == 1:
        mirrored = x < 0.5
        tail = _zeta(2, jnp.where(mirrored, 1 - x, x))
        return jnp.where(mirrored, jnp.square(math.pi / jnp.sin(math.pi * x)) - tail, tail)
    first, sign = jnp.where(x > 0, x, x - jnp.floor(x)), 2 * (n % 2) - 1
    # The terms before 0 are, but for their sign, those from `ceil(x) - x` up to `1 - x`.
    before = sign * (_zeta(n + 1, jnp.ceil(x) - x) - _zeta(n + 1, 1 - x))
    total = _zeta(n + 1, first) + jnp.where(x > 0, 0, before)
    total = jnp.where(_is_pole(x), jnp.inf, jnp.where(x == jnp.inf, jnp.nan, total))
    return sign * _factorial(n, x.dtype) * total


def erfcx(x: Array) -> Array:
    """`exp(x**2) * erfc(x)`, by its asymptotic series where the factors leave the range."""
    ratio, series = 0.5 / (x * x), jnp.ones_like(x)
    for odd in (11, 9, 7, 5, 3, 1):
        series = 1 - odd * ratio * series
    is_large = x > (8 if x.dtype == np.float32 else 25)
    return jnp.where(is_large, series / math.sqrt(math.pi) / x, jnp.exp(x * x) * lax.erfc(x))


def log_ndtr(x: Array) -> Array:
    t = x * math.sqrt(0.5)
    return jnp.where(x < -1, jnp.log(erfcx(-t) / 2) - t * t, jnp.log1p(-lax.erfc(t) / 2))


def entr(x: Array) -> Array:
    return jnp.where(x < 0, -jnp.inf, jnp.where(x == 0, 0, -x * jnp.log(x)))


def xlog1py(x: Array, y: Array) -> Array:
    return jnp.where((x == 0) & ~isnan(y), 0, x * jnp.log1p(y))


def _is_pole(x: Array) -> Array:
    return (x <= 0) & (x == jnp.floor(x))


def _factorial(n: Array | int, dtype: np.dtype) -> Array:
    """By way of its logarithm, as on the CPU. XLA's `lgamma` is too rough for that."""
    logarithms = jnp.asarray([math.lgamma(k + 1) for k in range(172)], dtype)  # 171! overflows
    return jnp.exp(lax.dynamic_index_in_dim(logarithms, jnp.asarray(n, np.int32), keepdims=False))


def _zeta(power: Array | int, q: Array) -> Array:
    """The sum of `(q + k) ** -power` over all `k >= 0`, for `q > 0`, by Euler and Maclaurin."""
    terms = 10
    total = sum((1 / (q + k)) ** power for k in range(terms))
    inverse, tail, factor = 1 / (q + terms), jnp.full_like(q, 0.5), power / 2
    for j, bernoulli in enumerate((1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730), 1):
        tail = tail + bernoulli * factor * inverse ** (2 * j - 1)
        factor *= (power + 2 * j - 1) * (power + 2 * j) / ((2 * j + 1) * (2 * j + 2))
    return total + inverse ** (power - 1) / (power - 1) + tail * inverse**power
