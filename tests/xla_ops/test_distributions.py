"""The samplers against the exact distributions, and their gradients against exact derivatives."""

import jax
import numpy as np
import pytest

from xla_ops._uniforms import threefry
from xla_ops.internal import distributions, draw_gradients

pytestmark = pytest.mark.slow

KEY, DRAWS = np.array([123, 456], np.int32), 2**17
gamma, poisson, binomial = (
    jax.jit(getattr(distributions, name)) for name in ("gamma", "poisson", "binomial")
)


@pytest.fixture(scope="module")
def stats():
    """SciPy comes with JAX."""
    from scipy import stats

    return stats


def drawn(sampler, *parameters):
    return np.asarray(sampler(KEY, *(np.full(DRAWS, p, np.float32) for p in parameters)))


def assert_follow(draws, distribution):
    """Kolmogorov's test, at a level of 1 in 100,000. A float stands for all that round to it."""
    values = np.unique(np.sort(draws)[:: DRAWS // 256])
    shares = np.searchsorted(np.sort(draws), values, "right") / DRAWS
    exact = distribution.cdf(values.astype(float) + np.spacing(values).astype(float) / 2)
    assert np.abs(shares - exact).max() * DRAWS**0.5 < 2.5


def test_the_hash_is_the_one_that_jax_uses():
    key = jax.random.wrap_key_data(KEY.astype(np.uint32), impl="threefry2x32")
    with jax.threefry_partitionable(True):
        want = jax.random.bits(key, (9,), np.uint32)
    x, y = threefry(KEY, np.zeros(9, np.uint32), np.arange(9, dtype=np.uint32))
    assert np.array_equal(x ^ y, want)


@pytest.mark.parametrize("concentration", [1e-3, 0.1, 0.9, 1, 2.5, 50, 1e4, 1e8, 2.0**40])
def test_gamma(concentration, stats):
    assert_follow(drawn(gamma, concentration), stats.gamma(concentration))


@pytest.mark.parametrize("rate", [1e-3, 0.5, 9.99, 10, 10.7, 33.3, 1e4, 1e7, 1e10])
def test_poisson(rate, stats):
    assert_follow(drawn(poisson, rate), stats.poisson(rate))


@pytest.mark.parametrize(
    ("count", "p"),
    [(1, 0.5), (19, 0.5), (20, 0.5), (25, 0.6), (1000, 0.999), (1e9, 3e-9), (1e10, 0.375)],
)
def test_binomial(count, p, stats):
    draws = drawn(binomial, count, p)
    assert 0 <= draws.min() <= draws.max() <= count
    assert_follow(draws, stats.binom(count, p))


def derivative(family, x, a, *others, step):
    """By central differences of the smaller tail."""
    up, down, here = (family(a + change, *others) for change in (step, -step, 0))
    change = np.where(here.cdf(x) < 0.5, down.cdf(x) - up.cdf(x), up.sf(x) - down.sf(x))
    return change / (2 * step * here.pdf(x))


def test_the_gradient_of_gamma(stats):
    random = np.random.default_rng(0)
    a = (10 ** random.uniform(-3, 5, 4000)).astype(np.float32)
    x = random.gamma(a).clip(1e-30).astype(np.float32)
    got = jax.jit(draw_gradients.gamma_gradient)(a, x)
    a, x = a.astype(float), x.astype(float)
    want = derivative(stats.gamma, x, a, step=1e-5 * np.minimum(a, a**0.5))
    np.testing.assert_allclose(got, want, rtol=2e-4)


def test_the_gradient_of_dirichlet(stats):
    random = np.random.default_rng(0)
    a, b = (10 ** random.uniform(-2, 4, (2, 4000))).astype(np.float32)
    x, total = random.beta(a, b).clip(1e-30, 1 - 1e-7).astype(np.float32), a + b
    got = jax.jit(draw_gradients.dirichlet_gradient)(x, a, total)
    x, a, b = x.astype(float), a.astype(float), total.astype(float) - a
    want = derivative(stats.beta, x, a, b, step=1e-5 * a) / (1 - x)
    np.testing.assert_allclose(got, want, rtol=2e-4)
