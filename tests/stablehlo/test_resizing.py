"""A module at new sizes is made from an earlier one, and is the one that JAX would have made."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import stablehlo
import xla_ops
from stablehlo import _jax_internals, _lowering
from stablehlo._tpu_check.catalog import examples
from stablehlo.internal import without_nested_jit


def flat(fn):
    """A new function each time, so that `lower` has no module for it."""

    def call(*arrays):
        with without_nested_jit():
            return fn(*arrays)

    return call


def floats(*shapes):
    return [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]


@pytest.fixture
def is_reused(monkeypatch):
    """Whether `fn` needs no lowering for the `new` inputs. Either way its module must be right."""
    lowered, lower = [], _jax_internals.lowered_text
    monkeypatch.setattr(_jax_internals, "lowered_text", lambda *a: lowered.append(a) or lower(*a))

    def check(fn, old, new, platform="tpu"):
        modules = []
        for forget, inputs in (True, old), (False, new), (True, new):
            if forget:
                _lowering._first_with.cache_clear()
            modules.append(stablehlo.lower(flat(fn), *inputs, platform=platform))
        _, resized, fresh = modules
        assert resized.text == fresh.text
        assert (resized.outputs, resized.hlo) == (fresh.outputs, fresh.hlo)
        return len(lowered) == 2

    return check


@pytest.mark.parametrize(("old", "new"), [(2, 20000), (300, 3)])
def test_a_new_length_is_not_lowered(is_reused, old, new):
    def block(x, w):
        y = xla_ops.gelu(xla_ops.layer_norm(x, 8) @ w)
        return {"scores": xla_ops.softmax(y.reshape(-1, 4)), "best": xla_ops.argmax(y, 0)}

    assert is_reused(block, floats((old, 8), (8, 12)), floats((new, 8), (8, 12)))


@pytest.mark.parametrize(
    ("fn", "old", "new"),
    [
        (lambda x: x * len(x), (3,), (4,)),
        (lambda x: x[1:], (3,), (4,)),
        (lambda x: x + np.arange(len(x)), (3,), (4,)),
        (lambda x: x * (0.0 if len(x) == 3 else -0.0), (3,), (4,)),
        (lambda x: x - 1 if len(x) == 3 else 1 - x, (3,), (4,)),
        (lambda x: [x] if len(x) == 3 else {"x": x}, (3,), (4,)),
        (lambda x: lax.cumsum(x), (3,), (4,)),
        (lambda x: lax.concatenate([x] * 17, 0), (3,), (4,)),
        (lambda x: jnp.stack([x] * 17), (16,), (4,)),
        (jnp.transpose, (3, 3), (3, 4)),
        (jnp.transpose, (3, 4), (1, 4)),
        (jnp.transpose, (3, 4), (0, 4)),
    ],
)
def test_a_trace_that_differs_in_more_than_sizes_is_lowered(is_reused, fn, old, new):
    assert not is_reused(fn, floats(old), floats(new))


def test_two_sizes_may_trade_places(is_reused):
    assert is_reused(lambda x: x.T @ x, floats((3, 4)), floats((4, 3)))


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cpu", "tpu"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "uint8", "complex64"])
def test_every_op_that_is_taken_to_lower_alike_at_any_size_does(is_reused, dtype, platform):
    unary = """abs ceil conj cos erf exp exp2 expm1 floor imag is_finite log log1p logistic neg
        bitwise_not real round rsqrt sign sin sqrt square tanh optimization_barrier"""
    binary = """add atan2 bitwise_and bitwise_or bitwise_xor complex div eq ge gt le lt max min mul
        ne pow rem shift_left shift_right_arithmetic shift_right_logical sub"""
    calls = [getattr(lax, name) for name in unary.split()]
    calls += [lambda x, name=name: getattr(lax, name)(x, x) for name in binary.split()]
    calls += [jnp.sum, jnp.prod, jnp.max, jnp.min, jnp.any, jnp.all]
    calls += [lambda x: jnp.argmax(x.real), lambda x: jnp.argmin(x.real)]
    calls += [lambda x: x**3, lambda x: x.T @ x, lambda x: x[::-1], lambda x: lax.clamp(x, x, x)]
    calls += [
        lambda x: lax.pad(x, x.dtype.type(1), [(1, 2, 1)] * 2),
        lambda x: lax.slice(x, (0, 0), (1, 1)).squeeze(),
        lambda x: lax.bitcast_convert_type(x, np.uint8),
        lambda x: lax.reduce_precision(x, 5, 10),
        lambda x: jnp.stack([x] * 16, 1),
        lambda x: jnp.concatenate([x, jnp.tril(x).copy()]),
    ]
    old, new = (jax.ShapeDtypeStruct((rows, 3), dtype) for rows in (200, 5))

    def all_that_take_it(x):
        results = []
        for call in calls:
            try:
                results.append(call(x))
            except (TypeError, ValueError):
                continue
        assert len(results) > len(calls) / 2
        return results

    assert is_reused(all_that_take_it, [old], [new], platform=platform)


def test_loops_stay_loops_and_other_jits_go():
    def fn(x):
        x = lax.fori_loop(0, 1000, lambda _, x: jnp.where(x > 0, x, 1), x)
        return lax.while_loop(lambda n: n < 3, lambda n: n + 1, 0), x

    text = stablehlo.lower(flat(fn), *floats((3,))).text
    assert (text.count("stablehlo.while"), "@_where" in text) == (2, False)
    seen = []
    with jax.disable_jit():  # a user's own loops are still unrolled
        lax.fori_loop(0, 3, lambda i, _: seen.append(int(i)), None)
    assert seen == [0, 1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "uint8", "int64"])
def test_every_op_gives_the_same_types_without_nested_jits(dtype):
    def results(fn, inputs):
        specs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs]
        with _jax_internals.isolated_tracing(), _lowering.inlining():
            try:
                return jax.eval_shape(fn, *specs)
            except TypeError as error:
                return str(error)

    for key, example in examples((6, 10), dtype).items():
        assert results(flat(example), example.inputs) == results(example, example.inputs), key
