"""Every op, called from torch on the XLA device, beside eager CPU PyTorch."""

import pytest
import torch
import torch_xla
from hypothesis import given
from hypothesis import strategies as st
from torch_xla.debug import metrics

import torch_bridge
from counters import ops_run_on_host
from op_rows import accepted, cases
from reference import assert_same, matrices, operand_pairs, with_gradient


@pytest.fixture(scope="module", autouse=True)
def _fixes():
    with torch_bridge.enabled():
        yield


def on_device(fn, pairs):
    """`fn` of each pair, as one graph that must not leave the device."""
    metrics.clear_counters()
    results = [fn(*(x.to(torch_xla.device()) for x in pair)) for pair in pairs]
    torch_xla.sync()
    assert ops_run_on_host() == []
    return results


@pytest.mark.parametrize(("row", "dtype"), cases())
def test_values(row, dtype):
    pairs = accepted(row, operand_pairs(dtype))
    assert_same(on_device(row.theirs, pairs), [row.theirs(*pair) for pair in pairs])


@pytest.mark.parametrize(("row", "dtype"), cases([torch.float32], differentiable=True))
def test_gradients(row, dtype, device):
    pairs = accepted(row, operand_pairs(dtype))
    if row.name == "pdist":  # the CPU's own backward pass kills the process on an empty matrix
        pairs = pairs[:2]
    for pair in pairs:
        got = with_gradient(row.theirs, *(x.to(device) for x in pair))
        assert_same(got, with_gradient(row.theirs, *pair))


@pytest.mark.parametrize(("row", "dtype"), cases([torch.float16, torch.int8]))
def test_drawn_edge_values(row, dtype):
    @given(st.tuples(matrices(dtype), matrices(dtype)))
    def check(pair):
        assert_same(on_device(row.theirs, [pair]), row.theirs(*pair))

    check()


@pytest.mark.parametrize(("row", "dtype"), cases([torch.float32]))
def test_ops_namespace_needs_no_enable(row, dtype):
    pair, op = operand_pairs(dtype)[0], getattr(torch_bridge.ops, row.name)
    with torch_bridge.enabled(only=[]):
        got = on_device(lambda x, y: row.ours(op, x, y), [pair])
    assert_same(got, row.theirs(*pair))
