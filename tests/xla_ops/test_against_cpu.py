"""Every op, called from JAX, beside eager CPU PyTorch."""

import inspect

import jax
import jax.numpy as jnp
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import xla_ops
from op_rows import ROWS, accepted, cases
from reference import (
    assert_same,
    cotangent_for,
    matrices,
    operand_pairs,
    to_cpu,
    to_jax,
    with_gradient,
)
from xla_ops._scans import logcumsumexp_by_doubling

pytestmark = pytest.mark.usefixtures("x64")


def test_every_public_op_has_a_row():
    elsewhere = {name for name in xla_ops.__all__ if "jagged" in name}
    elsewhere |= {name for name, _ in inspect.getmembers(xla_ops._dtypes, inspect.isfunction)}
    assert {row.name for row in ROWS} == set(xla_ops.__all__) - elsewhere


def test_all_lists_every_public_function():
    public = {name for name, _ in inspect.getmembers(xla_ops, inspect.isfunction)}
    assert public == set(xla_ops.__all__)


@pytest.mark.parametrize(("row", "dtype"), cases())
def test_values(row, dtype):
    pairs = accepted(row, operand_pairs(dtype))
    run = jax.jit(lambda pairs: [row.in_jax(*pair) for pair in pairs])
    assert_same(run(jax.tree.map(to_jax, pairs)), [row.theirs(*pair) for pair in pairs])


@pytest.mark.parametrize(("row", "dtype"), cases([torch.float32], differentiable=True))
def test_gradients_under_vmap(row, dtype):
    _, (x, y), *_ = operand_pairs(dtype)
    xs, ys = torch.stack([x, y / 8]), torch.stack([y, x])
    cotangent = to_jax(cotangent_for(to_cpu(torch.utils._pytree.tree_leaves(row.theirs(x, y))[0])))

    def loss(x, y):
        return jnp.sum(jax.tree.leaves(row.in_jax(x, y))[0] * cotangent)

    got = jax.jit(jax.vmap(jax.grad(loss)))(to_jax(xs), to_jax(ys))
    assert_same(list(got), [with_gradient(row.theirs, *pair) for pair in zip(xs, ys, strict=True)])


@pytest.mark.parametrize(("row", "dtype"), cases([torch.float32, torch.int64]))
def test_drawn_edge_values(row, dtype):
    run = jax.jit(row.in_jax)

    @given(st.tuples(matrices(dtype), matrices(dtype)))
    def check(pair):
        assert_same(run(*map(to_jax, pair)), row.theirs(*pair))

    check()


@pytest.mark.parametrize("axis", [0, 1])
def test_the_scan_that_only_a_tpu_gets(axis):
    for x, _ in operand_pairs(torch.float32)[:3]:
        assert_same(logcumsumexp_by_doubling(to_jax(x), axis), x.logcumsumexp(axis))
