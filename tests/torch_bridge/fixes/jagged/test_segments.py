"""`torch.segment_reduce` on the XLA device against the CPU."""

import math

import pytest
import torch
import torch_xla
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch_xla.debug import metrics

from counters import ops_run_on_host

pytestmark = pytest.mark.usefixtures("fixes")

REDUCTIONS = ["max", "amin", "sum", "mean", "prod"]
ELEMENTS = st.sampled_from([math.nan, math.inf, -math.inf, 0.0, 0.0, 1.0, 2.0, 2.0, -0.5, -3.0])


def results(data, device, **options):
    options = {k: v.to(device) if torch.is_tensor(v) else v for k, v in options.items()}
    leaf, found = data.clone().to(device).requires_grad_(), []
    for reduce in REDUCTIONS:
        result = torch.segment_reduce(leaf, reduce, **options)
        weights = (torch.arange(result.numel()) - 2).view(result.shape).to(data.dtype)
        found += [result.detach(), *torch.autograd.grad(result, leaf, weights.to(device))]
    torch_xla.sync()
    return [tensor.cpu() for tensor in found]


def assert_matches_cpu(data, device, **options):
    metrics.clear_counters()
    got = results(data, device, **options)
    assert ops_run_on_host() == []
    assert_close(got, results(data, "cpu", **options), equal_nan=True)


@pytest.mark.parametrize("initial", [None, 1.5])
@given(
    elements=st.lists(ELEMENTS, min_size=16, max_size=16),
    cuts=st.lists(st.integers(0, 8), min_size=3, max_size=3),
)
def test_any_segments(initial, elements, cuts, device):
    lengths = torch.tensor([0, *sorted(cuts), 8]).diff()
    assert_matches_cpu(torch.tensor(elements).view(8, 2), device, lengths=lengths, initial=initial)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
def test_offsets_for_each_batch(dtype, device):
    data = (torch.arange(20) % 7 - 2).view(2, 5, 2).to(dtype)
    offsets = torch.tensor([[0, 2, 2, 5], [0, 1, 3, 5]], dtype=torch.int32)
    assert_matches_cpu(data, device, offsets=offsets, axis=-2, initial=2)


def test_no_data(device):
    assert_matches_cpu(torch.ones(0, 2), device, lengths=torch.tensor([0, 0]))


def test_lengths_on_the_host_are_checked(device):
    data = torch.ones(3).to(device).requires_grad_()
    torch.segment_reduce(data, "mean", lengths=torch.tensor([2, 1])).sum().backward()
    assert data.grad.tolist() == [0.5, 0.5, 1]
    with pytest.raises(RuntimeError, match="add up to 3"):
        torch.segment_reduce(data, "sum", lengths=torch.tensor([2, 2]))
    with pytest.raises(RuntimeError, match="negative length"):
        torch.segment_reduce(data, "sum", lengths=torch.tensor([4, -1]))
    with pytest.raises(ValueError, match="sorted offsets"):
        torch.segment_reduce(data, "sum", offsets=torch.tensor([0, 3, 2]))
    with pytest.raises(RuntimeError, match="segments for each batch"):
        torch.segment_reduce(data[None], "sum", lengths=torch.tensor([[3], [3]]), axis=1)


@pytest.mark.parametrize(
    ("dtype", "reduce", "lengths_dtype", "axis"),
    [
        (torch.int32, "sum", torch.int64, 0),
        (torch.float32, "median", torch.int64, 0),
        (torch.float32, "sum", torch.float32, 0),
        (torch.float32, "sum", None, 0),
        (torch.float32, "sum", torch.int64, 1),
        (torch.float32, "sum", torch.int64, 2),
    ],
)
def test_rejects_what_the_cpu_rejects(dtype, reduce, lengths_dtype, axis, device):
    def error_type(place):
        lengths = lengths_dtype and torch.tensor([3], dtype=lengths_dtype).to(place)
        data = torch.ones(3, 2, dtype=dtype).to(place)
        with pytest.raises((RuntimeError, IndexError)) as caught:
            torch.segment_reduce(data, reduce, lengths=lengths, axis=axis)
        return caught.type

    assert error_type(device) is error_type("cpu")


def test_compile(device):
    def pool(data, lengths):
        return torch.segment_reduce(data, "max", lengths=lengths)

    data = torch.tensor([1.0, 4.0, 2.0]).to(device).requires_grad_()
    compiled = torch.compile(pool, backend="openxla", fullgraph=True)
    result = compiled(data, torch.tensor([2, 0, 1]).to(device))
    result.sum().backward()
    assert (result.tolist(), data.grad.tolist()) == ([4, -math.inf, 2], [0, 1, 1])
