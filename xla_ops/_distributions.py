"""Draws from named distributions, for a `key` as in `_uniforms.py`.

The CPU draws in float64. These keep to float32, in forms that do not cancel for large parameters.
"""

import itertools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xla_ops._promotion import accumulator, is_exact
from xla_ops._uniforms import below_one, uniform_pair

# Takes two uniform arrays, and gives candidates and whether each is accepted.
Proposal = Callable[[Array, Array], tuple[Array, Array]]

_LEAST_LOGARITHM = math.log(np.finfo(np.float64).tiny)
# A count whose mean is below the first passes the second once in 10**10 draws.
_SMALL_MEAN, _MOST_OF_SMALL = 10, 36


def gamma(key: Array, concentration: Array) -> Array:
    """Never below the least normal number, which also stands for NaN, as on the CPU."""
    base, logarithm = _gamma_factors(key, concentration)
    return _above_zero(base * jnp.exp(logarithm), concentration.dtype)


def dirichlet(key: Array, concentration: Array) -> Array:
    """Gamma draws over their sum along the last axis. The draws have float64's range."""
    base, logarithm = _gamma_factors(key, jnp.atleast_1d(concentration))
    in_range = jnp.log(base) + logarithm > _LEAST_LOGARITHM
    base, logarithm = jnp.where(in_range, base, 1), jnp.where(in_range, logarithm, _LEAST_LOGARITHM)
    draws = base * jnp.exp(logarithm - logarithm.max(-1, keepdims=True))
    shares = (draws / draws.sum(-1, keepdims=True)).reshape(concentration.shape)
    return jnp.minimum(_above_zero(shares, concentration.dtype), below_one(concentration.dtype))


def poisson(key: Array, rate: Array) -> Array:
    """NaN for a rate that is negative or NaN, where the CPU raises."""
    mean = rate.astype(accumulator(rate.dtype))
    draws = _successes(key, mean, jnp.zeros_like(mean), jnp.full_like(mean, jnp.inf))
    return jnp.where(mean >= 0, draws, jnp.nan).astype(rate.dtype)


def binomial(key: Array, count: Array, probability: Array) -> Array:
    dtype = accumulator(count.dtype)
    n, p = jnp.broadcast_arrays(count.astype(dtype), probability.astype(dtype))
    trials, rarer = jnp.floor(n), jnp.where(p > 0.5, 1 - p, p)
    rare = _successes(key, trials * rarer, rarer, trials)
    draws = jnp.where((p > 0.5) & (n != jnp.inf), n - rare, rare)
    return jnp.where((n <= 0) | (p <= 0), 0, jnp.where(p >= 1, n, draws)).astype(count.dtype)


def cauchy(key: Array, like: Array, median: Array, scale: Array) -> Array:
    u, side = uniform_pair(key, _widened(like), 0)
    size = jnp.cos(u * (math.pi / 2)) / jnp.sin(u * (math.pi / 2))
    return (median + scale * jnp.where(side < 0.5, -size, size)).astype(like.dtype)


def log_normal(key: Array, like: Array, mean: Array, deviation: Array) -> Array:
    u, _ = uniform_pair(key, _widened(like), 0)
    return jnp.exp(mean + deviation * _normal(u)).astype(like.dtype)


def geometric(key: Array, like: Array, rate: Array) -> Array:
    """The trials up to the first success, where each fails with the chance `exp(-rate)`."""
    u, _ = uniform_pair(key, _widened(like), 0)
    return jnp.maximum(jnp.ceil(-jnp.log(u) / rate), 1).astype(like.dtype)


def _widened(like: Array) -> Array:
    return like.astype(np.float32 if is_exact(like.dtype) else accumulator(like.dtype))


def _above_zero(x: Array, dtype: np.dtype) -> Array:
    least = float(jnp.finfo(dtype).tiny)
    return jnp.where(x > least, x, least).astype(dtype)


def _normal(u: Array) -> Array:
    return math.sqrt(2) * lax.erf_inv(jnp.maximum(2 * u - 1, -below_one(u.dtype)))


def _first_accepted(key: Array, propose: Proposal, like: Array, wanted: Array) -> Array:
    """Each `wanted` element's first accepted candidate. Turn 0 is left to the caller."""

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        turn, draws, waiting = state
        candidates, accepted = propose(*uniform_pair(key, like, turn))
        return turn + 1, jnp.where(waiting, candidates, draws), waiting & ~accepted

    return lax.while_loop(lambda state: state[2].any(), attempt, (jnp.int32(1), like, wanted))[1]


def _gamma_factors(key: Array, concentration: Array) -> tuple[Array, Array]:
    """A draw as `base * exp(logarithm)`, by the method of Marsaglia and Tsang (2000)."""
    a = _widened(concentration)
    centre = jnp.where(a < 1, a + 1, a) - 1 / 3
    spread = lax.rsqrt(centre) / 3

    def propose(u: Array, v: Array) -> tuple[Array, Array]:
        x = _normal(u)
        t = spread * x
        rejected = (t <= -1) | (jnp.log(v) >= jnp.square(x * t) / 3 * _log1p_from(4, t))
        nearby = centre + centre * (t * (3 + t * (3 + t)))  # `1 + t` would round a small `t`
        draws = jnp.where((abs(t) < 0.25) & (t != 0), nearby, centre * (1 + t) ** 3)
        return draws, ~rejected  # NaN is accepted, so that the loop ends

    base = _first_accepted(key, propose, a, jnp.ones(a.shape, bool))
    shrinking = jnp.log(uniform_pair(key, a, 0)[0]) / a
    return base, jnp.where(a == 0, -jnp.inf, jnp.where(a < 1, shrinking, 0))


def _successes(key: Array, mean: Array, p: Array, trials: Array) -> Array:
    """Binomial draws for `p <= 0.5`. With `p = 0` and endless trials they are Poisson draws."""
    is_small = mean < _SMALL_MEAN
    is_large = ~is_small & (mean < jnp.inf) & (p >= 0)
    many = jnp.where(is_large, _by_rejection(key, mean, p, trials, is_large), mean)
    return jnp.where(is_small, _by_inversion(key, mean, p, trials), many)


def _by_inversion(key: Array, mean: Array, p: Array, trials: Array) -> Array:
    """The chances are summed from the least, so that rounding does not swamp a rare count."""
    chances = [jnp.exp(mean * (p * _log1p_from(2, -p) - 1))]
    for k in range(_MOST_OF_SMALL):
        ratio = jnp.where(k < trials, (mean - k * p) / (1 - p), 0) * (1 / (k + 1))
        chances.append(chances[-1] * ratio)
    u, _ = uniform_pair(key, mean, 0)
    tails = itertools.accumulate(chances[:0:-1])
    return sum(((u < tail).astype(u.dtype) for tail in tails), jnp.zeros_like(u))


def _by_rejection(key: Array, mean: Array, p: Array, trials: Array, wanted: Array) -> Array:
    """Hörmann's transformed rejection (1993), with counts as steps from the mean's whole part."""
    deviation, whole = jnp.sqrt(mean * (1 - p)), jnp.floor(mean)
    fraction = mean - whole
    b = 1.15 + 2.53 * deviation
    a = 0.0248 * b + 0.01 * p - 0.0873
    height = (2.83 + 5.1 / b) * deviation

    def log_chance(steps: Array) -> Array:
        excess = steps - fraction
        return _log_poisson(mean, excess) + _log_poisson(trials - mean, -excess)

    at_mode = log_chance(jnp.floor(fraction + p))

    def propose(u: Array, v: Array) -> tuple[Array, Array]:
        margin = jnp.minimum(u, 1 - u)
        steps = jnp.floor((2 * a / margin + b) * (u - 0.5) + fraction + 0.5)
        under = jnp.log(v * height / (a / margin**2 + b)) <= log_chance(steps) - at_mode
        return whole + steps, under & (steps >= -whole) & (steps <= trials - whole)

    return _first_accepted(key, propose, mean, wanted)


def _log_poisson(mean: Array, excess: Array) -> Array:
    """The log of the chance of `mean + excess`, up to a term in `mean`, by Stirling's series."""
    t, inverse = (excess + 1) / mean, 1 / (mean + excess + 1)
    deviance = (excess + 1) * t * (1 + (1 + t) * _log1p_from(2, t))
    stirling = inverse * (1 / 12 - inverse**2 * (1 / 360 - inverse**2 / 1260))
    return jnp.log1p(t) / 2 - deviance - stirling


def _log1p_from(first: int, t: Array) -> Array:
    """The terms of the series of `log1p(t)` from `t**first` on, divided by that power."""
    series = jnp.zeros_like(t)
    for k in reversed(range(first, first + 12)):
        series = series * t - (-1) ** k / k
    rest = jnp.log1p(t)
    for k in range(1, first):
        rest = rest / t + (-1) ** k / k
    return jnp.where(abs(t) < 0.25, series, rest / t)
