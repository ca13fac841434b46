"""Per-dtype values and casts, beside Python's exact arithmetic. These tests need no torch."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import xla_ops

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
WITH_INFINITY = ["float8_e5m2", "float16", "bfloat16", "float32", "float64"]
WITHOUT_INFINITY = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2fnuz"]
FLOATS = WITH_INFINITY + WITHOUT_INFINITY
EDGES = [math.nan, math.inf, -math.inf, 0.0, 2.0**31, 2.0**63, -(2.0**63), 2.0**64, 65520.0, -0.9]

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.parametrize(
    ("dtype", "lowest", "largest"),
    [
        ("bool", False, True),
        ("int8", -128, 127),
        ("int64", -(2**63), 2**63 - 1),
        ("uint64", 0, 2**64 - 1),
        ("float8_e4m3fn", -448, 448),
        ("float8_e5m2", -57344, 57344),
        ("float16", -65504, 65504),
        ("bfloat16", -255 * 2.0**120, 255 * 2.0**120),
    ],
)
def test_finite_limits(dtype, lowest, largest):
    limits = xla_ops.finite_min(dtype), xla_ops.finite_max(dtype)
    assert [limit.item() for limit in limits] == [lowest, largest]
    assert {limit.dtype for limit in limits} == {jnp.dtype(dtype)}


@pytest.mark.parametrize("dtype", ["bool", *INTEGERS, *FLOATS])
def test_identities_are_infinite_where_the_dtype_allows(dtype):
    identities = xla_ops.max_identity(dtype).item(), xla_ops.min_identity(dtype).item()
    limits = xla_ops.finite_min(dtype).item(), xla_ops.finite_max(dtype).item()
    assert xla_ops.has_infinity(dtype) == (dtype in WITH_INFINITY)
    assert identities == ((-math.inf, math.inf) if dtype in WITH_INFINITY else limits)


def test_complex_has_no_limits():
    with pytest.raises(TypeError, match="complex64 has no limits"):
        xla_ops.finite_max(jnp.complex64)


def saturated(value, dtype):
    low, high = xla_ops.finite_min(dtype).item(), xla_ops.finite_max(dtype).item()
    if dtype in INTEGERS:
        return 0 if math.isnan(value) else int(min(max(value, low), high))
    if math.isnan(value) or (math.isinf(value) and dtype in WITH_INFINITY):
        return value
    return np.float64(min(max(value, low), high)).astype(jnp.dtype(dtype)).item()


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS)
@pytest.mark.parametrize("source", ["float32", "int64", "uint64"])
def test_saturating_cast(source, dtype):
    cast = jax.jit(xla_ops.saturating_cast, static_argnums=1)
    if source == "float32":
        values = st.sampled_from(EDGES) | st.integers(-(2**127), 2**127).map(float)
    else:
        values = st.integers(int(np.iinfo(source).min), int(np.iinfo(source).max))

    @given(st.lists(values, min_size=8, max_size=8))
    def check(drawn):
        x = np.array(drawn, source)
        want = np.array([saturated(value, dtype) for value in x.tolist()], jnp.dtype(dtype))
        got = np.asarray(cast(x, dtype))
        assert got.dtype == want.dtype
        np.testing.assert_equal(got.tolist(), want.tolist())

    check()


def test_host_values_saturate_before_jax_narrows_them():
    jax.config.update("jax_enable_x64", False)
    assert xla_ops.saturating_cast(2**70, jnp.int32) == 2**31 - 1
    assert xla_ops.saturating_cast(np.float64(1e300), jnp.float32) == np.finfo(np.float32).max


@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_to_num_saturates_to_the_dtype(dtype):
    largest = xla_ops.finite_max(dtype).item()
    infinite = [math.inf, -math.inf] if dtype in WITH_INFINITY else [largest, -largest]
    x = jnp.array([math.nan, *infinite, 2], dtype)
    assert xla_ops.nan_to_num(x).tolist() == [0, largest, -largest, 2]
    assert xla_ops.isfinite(x).tolist() == [False, *[dtype not in WITH_INFINITY] * 2, True]
    assert xla_ops.nan_to_num(x, np.finfo(float).max, saturate=True)[0].item() == largest


def test_nan_to_num_takes_traced_replacements_and_replaces_once():
    x = jnp.array([math.nan, math.inf, -math.inf], jnp.float16)
    replaced = jax.vmap(lambda value: xla_ops.nan_to_num(x, value, -value, 1))
    assert replaced(jnp.array([math.inf, 1e6])).tolist() == [[math.inf, -math.inf, 1]] * 2


@pytest.mark.parametrize("diagonal", [-(2**40), -2, 0, np.int64(1), 9])
def test_a_mask_of_minus_infinity_stays_free_of_nan(diagonal):
    mask = jnp.full((2, 3, 4), -jnp.inf)
    offsets = np.broadcast_to(np.arange(4) - np.arange(3)[:, None], mask.shape)
    for op, kept in [(xla_ops.triu, offsets >= diagonal), (xla_ops.tril, offsets <= diagonal)]:
        np.testing.assert_array_equal(op(mask, diagonal), np.where(kept, -np.inf, 0))
