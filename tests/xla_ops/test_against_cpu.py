"""Every op, called from JAX, beside eager CPU PyTorch."""

import inspect
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import xla_ops
from op_rows import ROWS, accepted, each, naming
from reference import (
    assert_same,
    cotangent_for,
    drawn_pairs,
    matrices,
    operand_pairs,
    to_cpu,
    to_jax,
    with_gradient,
)
from xla_ops._scans import logcumsumexp_by_doubling

pytestmark = pytest.mark.usefixtures("x64")

BINDINGS = Path(__file__).parents[2] / "torch_bridge" / "_fixes"
DRAWN_DTYPES = (torch.float32, torch.float16, torch.int64, torch.int8)


def test_every_public_op_has_a_row_or_a_binding():
    source = "".join(path.read_text() for path in BINDINGS.rglob("*.py"))
    bound = set(re.findall(r"\bxla_ops\.(\w+)", source))
    elsewhere = {name for name in xla_ops.__all__ if "jagged" in name}
    apart = ("test_layers_and_losses.py", "test_detection.py")
    tested_apart = "".join(Path(__file__).with_name(name).read_text() for name in apart)
    elsewhere |= set(re.findall(r"\bxla_ops\.(\w+)", tested_apart))
    elsewhere |= {name for name, _ in inspect.getmembers(xla_ops._dtypes, inspect.isfunction)}
    assert set(xla_ops.__all__) - elsewhere - bound - {row.name for row in ROWS} == set()


def test_all_lists_every_public_function():
    public = {name for name, _ in inspect.getmembers(xla_ops, inspect.isfunction)}
    assert public == set(xla_ops.__all__)


def assert_row(row, got, pairs):
    with naming(row, pairs):
        assert_same(got, [row.theirs(*pair) for pair in pairs])


@each(ROWS)
def test_values(row):
    """Compiling is most of the cost, so one program serves every dtype and every 4 x 6 pair."""
    # tests/parity and tests/torch_bridge run the other dtypes through the bindings.
    dtypes = [dtype for dtype in row.dtypes if dtype in DRAWN_DTYPES] or row.dtypes[:1]
    pairs = [accepted(row, operand_pairs(dtype)) for dtype in dtypes]
    shapes = [[edges, *small] for edges, _, *small in pairs]
    operands = jax.tree.map(to_jax, shapes)
    run = jax.jit(lambda operands: [[row.in_jax(*pair) for pair in some] for some in operands])
    for got, some in zip(run(operands), shapes, strict=True):
        assert_row(row, got, some)

    for index, (dtype, (_, ordinary, *_)) in enumerate(zip(dtypes, pairs, strict=True)):
        for pair in [ordinary, *(drawn_pairs(dtype) if dtype in DRAWN_DTYPES else ())]:
            operands[index][0] = tuple(map(to_jax, pair))
            assert_row(row, run(operands)[index][:1], [pair])


@each(row for row in ROWS if row.differentiable)
def test_gradients_under_vmap(row):
    _, (x, y), *_ = operand_pairs(torch.float32)
    xs, ys = torch.stack([x, y / 8]), torch.stack([y, x])
    cotangent = to_jax(cotangent_for(to_cpu(torch.utils._pytree.tree_leaves(row.theirs(x, y))[0])))

    def loss(x, y):
        return jnp.sum(jax.tree.leaves(row.in_jax(x, y))[0] * cotangent)

    got = jax.jit(jax.vmap(jax.grad(loss)))(to_jax(xs), to_jax(ys))
    assert_same(list(got), [with_gradient(row.theirs, *pair) for pair in zip(xs, ys, strict=True)])


@pytest.mark.parametrize("axis", [0, 1])
def test_the_scan_that_only_a_tpu_gets(axis):
    for x, _ in operand_pairs(torch.float32)[:3]:
        assert_same(logcumsumexp_by_doubling(to_jax(x), axis), x.logcumsumexp(axis))


@given(matrices(torch.float32), st.integers(1, 6))
def test_selection_by_rank_agrees_with_a_stable_sort(x, k):
    ranked = x.sort(stable=True)
    assert_same(xla_ops.kthvalue(to_jax(x), k), [part[:, k - 1] for part in ranked])
    assert_same(xla_ops.topk(to_jax(x.T), 3, 0, largest=False), [part[:, :3].T for part in ranked])


def test_elu_is_accurate_on_both_sides_of_its_series():
    x = -torch.logspace(-30, 1, 4000)
    want = torch.nn.functional.elu(x.double()).float()
    torch.testing.assert_close(to_cpu(xla_ops.elu(to_jax(x))), want, rtol=1e-6, atol=0)


def test_log_sigmoid_is_accurate_where_it_is_small():
    x = torch.linspace(-5, 80, 2000)
    want = torch.nn.functional.logsigmoid(x.double()).float()
    torch.testing.assert_close(to_cpu(xla_ops.log_sigmoid(to_jax(x))), want, rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int64", "uint64"])
def test_embedding_bag_takes_exact_maxima_of_integers(dtype):
    lowest, largest = xla_ops.finite_min(dtype), xla_ops.finite_max(dtype)
    table = jnp.array([[lowest, largest], [lowest, lowest]])
    bags = xla_ops.embedding_bag(table, jnp.array([1, 0, 1]), jnp.array([0, 2]), "max")
    assert bags.tolist() == table.tolist()


@pytest.mark.filterwarnings("error")
def test_resize_linear_takes_complex_numbers_by_parts():
    parts = torch.arange(8.0).square().view(1, 2, 4)
    real, imag = torch.nn.functional.interpolate(parts, 7, mode="linear")[0]
    got = xla_ops.resize_linear(to_jax(torch.complex(*parts[0])), [7])
    assert_same(got, torch.complex(real, imag))
