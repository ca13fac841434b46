"""How a Gamma or Beta draw moves with a concentration, while its quantile stays the same.

That is the integral of the score over one tail, divided by the density at the draw. We take the
tail that leads away from the mode, on a logarithmic scale. Where a small concentration would make
it long, its first term is integrated by parts. The CPU approximates the same derivatives.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xla_ops._promotion import widen

_FIRST_NODE, _SPACING, _NODES = -3.0, 0.25, 28


def gamma_gradient(concentration: Array, draw: Array, /) -> Array:
    """The derivative of `draw`, from a Gamma distribution of rate 1."""
    (a, x), _ = widen(concentration, draw)
    is_low = x < a + 1
    raised, direction = jnp.where(is_low, a + 1, a), jnp.where(is_low, -1, 1).astype(x.dtype)
    score = jnp.log(x) - lax.digamma(raised)

    def integrand(distance: Array) -> Array:
        s = direction * distance
        return direction * (score + s) * jnp.exp(raised * s - x * jnp.expm1(s))

    tail = x * _integral(integrand, 1 / (abs(x - raised) + jnp.sqrt(x)))
    gradient = jnp.where(is_low, x / a * (tail - score), tail)
    gradient = jnp.where(_is_large(a), _near_normal(x / a), gradient)
    # The CPU has 0 for what is undefined among the small draws.
    return jnp.where((x < 0.8) & jnp.isnan(gradient), 0, gradient).astype(draw.dtype)


def dirichlet_gradient(draw: Array, concentration: Array, total: Array, /) -> Array:
    """The derivative of `draw`, from `Beta(a, total - a)`, by `a`, divided by `1 - draw`."""
    (x, a, total), _ = widen(draw, concentration, total)
    b = total - a
    is_low = x < (a + 1) / (total + 2)
    slope = _digamma_slope(jnp.where(is_low, a + 1, a), b)
    # Along the tail one of `x` and `1 - x` shrinks to 0, and the other grows to 1.
    shrinking, growing = jnp.where(is_low, x, 1 - x), jnp.where(is_low, 1 - x, x)
    own, other = jnp.where(is_low, a, b), jnp.where(is_low, b, a)

    def integrand(s: Array) -> Array:
        fall = -jnp.log1p(growing * jnp.expm1(s))
        rise = jnp.where(shrinking > 0.5, fall + s, -jnp.log1p(shrinking * jnp.expm1(-s)))
        rest = total * shrinking * jnp.exp(fall)
        low, high = -rest * (jnp.log(x) + fall + b * slope), jnp.log(x) + rise + rest * slope
        return jnp.where(is_low, low, high) * jnp.exp(own * fall + other * rise)

    steepness = abs((own + 1) * growing - other * shrinking) + jnp.sqrt((total + 1) * x * (1 - x))
    tail = _integral(integrand, 1 / steepness)
    low, high = x / a * (1 / total - b * slope - jnp.log(x) + tail), x * (slope + tail)
    gradient = jnp.where(is_low, low, high)
    gradient = jnp.where(_is_large(a) & _is_large(b), _near_normal(x * total / a) / total, gradient)
    return jnp.where((x == 0) | (a == 0) | (b == 0), 0, gradient).astype(draw.dtype)


def _integral(integrand: Callable[[Array], Array], width: Array) -> Array:
    """From 0 to infinity, of what decays within a few `width`s, by a double exponential rule."""

    def add_node(k: Array, total: Array) -> Array:
        t = _FIRST_NODE + _SPACING * k.astype(width.dtype)
        s = width * jnp.exp(t - jnp.exp(-t))
        return total + _SPACING * (1 + jnp.exp(-t)) * s * integrand(s)

    return lax.fori_loop(np.int32(0), np.int32(_NODES), add_node, jnp.zeros_like(width))


def _is_large(concentration: Array) -> Array:
    """Whether the integral's rounding would exceed the error of `_near_normal`."""
    return concentration > float(jnp.finfo(concentration.dtype).eps) ** -0.5


def _near_normal(ratio: Array) -> Array:
    """The limit for large concentrations, by the `ratio` of a draw to the mean."""
    t = ratio - 1
    return ratio * jnp.where(abs(t) < 1e-3, 1 - t / 2 + t * t / 3, jnp.log(ratio) / t)


def _digamma_slope(a: Array, b: Array) -> Array:
    """`(digamma(a + b) - digamma(a)) / b`, which does not cancel for a small `b`."""
    shift = 6
    u, v = 1 / (a + shift), 1 / (a + b + shift)
    series = u * v * (1 / 2 + (u + v) * (1 / 12 - (u * u + v * v) / 120))
    return sum(1 / (a + k) / (a + b + k) for k in range(shift)) + jnp.log1p(b * u) / b + series
