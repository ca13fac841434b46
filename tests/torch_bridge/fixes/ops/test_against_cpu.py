"""What tests/parity leaves out of the ops on the XLA device, beside eager CPU PyTorch."""

import pytest
import torch
import torch_xla
from torch_xla.debug import metrics

import torch_bridge
from counters import ops_run_on_host
from op_rows import ROWS, accepted, each, naming
from reference import assert_same, operand_pairs, with_gradient

NOT_SWEPT = (torch.bool, torch.int16, torch.complex64, torch.complex128)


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


@each(row for row in ROWS if set(row.dtypes) & set(NOT_SWEPT))
def test_edge_values_of_other_dtypes(row):
    pairs = [operand_pairs(dtype)[0] for dtype in row.dtypes if dtype in NOT_SWEPT]
    assert_same(on_device(row.theirs, pairs), [row.theirs(*pair) for pair in pairs])


# The CPU's own backward pass of `pdist` kills the process on an empty matrix.
def test_gradients_of_empty_and_0d_tensors(device):
    for row in (row for row in ROWS if row.differentiable and row.name != "pdist"):
        for pair in accepted(row, operand_pairs(torch.float32))[2:]:
            with naming(row, pair):
                got = with_gradient(row.theirs, *(x.to(device) for x in pair))
                assert_same(got, with_gradient(row.theirs, *pair))


def test_ops_namespace_needs_no_enable():
    def ours(x, y):
        return [row.ours(getattr(torch_bridge.ops, row.name), x, y) for row in ROWS]

    pair = operand_pairs(torch.float32)[0]
    with torch_bridge.enabled(only=[]):
        (results,) = on_device(ours, [pair])
    for row, got in zip(ROWS, results, strict=True):
        with naming(row, pair):
            assert_same(got, row.theirs(*pair))
