"""Matrix products and attention on jagged XLA tensors, against the CPU, one dense row at a time."""

import itertools

import pytest
import torch
import torch.nn.functional as F
import torch_xla
from torch.nested import nested_tensor_from_jagged as jagged
from torch.testing import assert_close
from torch_xla.debug import metrics

import torch_bridge
from counters import ops_run_on_host

OFFSETS = [0, 2, 2, 6, 7]
attend = F.scaled_dot_product_attention


@pytest.fixture(scope="module", autouse=True)
def _fixes():
    with torch_bridge.enabled():
        yield


def samples(place, *shapes):
    source = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=source).to(place).requires_grad_() for shape in shapes]


def with_gradients(result, leaves):
    result = result.values() if result.is_nested else result
    (weights,) = samples(result.device, result.shape)
    results = [result, *torch.autograd.grad(result, leaves, weights.to(result.dtype))]
    torch_xla.sync()
    return results


def assert_matches(fn, shapes, device, offsets=OFFSETS, **layout):
    """`fn` takes rows, from values of the first shape, and dense tensors of the others."""
    metrics.clear_all()
    leaves = samples(device, *shapes)
    got = with_gradients(
        fn(jagged(leaves[0], torch.tensor(offsets), **layout), *leaves[1:]), leaves
    )
    assert ops_run_on_host() == []
    values, *dense = leaves = samples("cpu", *shapes)
    rows = [
        fn(values[None, start:end], *(x[[row]] if x.dim() > 2 else x for x in dense))
        for row, (start, end) in enumerate(itertools.pairwise(offsets))
    ]
    want = torch.cat(rows) if len(got[0]) == len(rows) else torch.cat(rows, 1)[0]
    assert_close(got, with_gradients(want, leaves), check_device=False, rtol=1e-4, atol=1e-5)


PRODUCTS = {
    "one matrix": (lambda x, w: x @ w, [(7, 3), (3, 2)]),
    "a matrix per row": (torch.bmm, [(7, 3), (4, 3, 2)]),
    "from the left": (lambda x, w: (w @ x.transpose(1, 2)).transpose(1, 2), [(7, 3), (2, 3)]),
    "per row from the left": (
        lambda x, w: w.bmm(x.transpose(1, 2)).transpose(1, 2),
        [(7, 3), (4, 2, 3)],
    ),
    "heads": (lambda x, w: (x.transpose(1, 2) @ w).transpose(1, 2), [(7, 2, 3), (4, 2, 3, 5)]),
    "over the ragged dim": (lambda x: torch.matmul(x.transpose(1, 2), x.sin()), [(7, 3)]),
    "a ragged batch": (lambda x: x @ x.transpose(2, 3), [(7, 2, 3)]),
    "linear": (lambda x, w, b: F.linear(x, w, b), [(7, 2, 3), (5, 3), (5,)]),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_products(name, device):
    assert_matches(*PRODUCTS[name], device)


def self_attention(x, *weights, **options):
    q, k, v = (F.linear(x, w).unflatten(-1, (2, 2)).transpose(1, 2) for w in weights)
    return attend(q, k, v, **options).transpose(1, 2).flatten(-2)


@pytest.mark.parametrize(
    ("options", "offsets", "layout"),
    [
        ({"is_causal": True}, OFFSETS, {"max_seqlen": 4}),
        ({"scale": 0.3}, OFFSETS, {}),
        ({}, [0, 3, 133, 300], {}),
    ],
)
def test_self_attention(options, offsets, layout, device):
    def fn(x, *weights):
        return self_attention(x / 4, *weights, **options) / 4

    assert_matches(fn, [(offsets[-1], 3), *[(4, 3)] * 3], device, offsets, **layout)


def test_cross_attention_matches_the_cpus_jagged_tensors(device):
    results = []
    for place in (device, "cpu"):
        leaves = samples(place, (5, 2, 8), (7, 2, 8), (7, 2, 8))
        queries, keys = torch.tensor([0, 2, 5]), torch.tensor([0, 6, 7])
        pairs = zip(leaves, (queries, keys, keys), strict=True)
        result = attend(*(jagged(x, offsets).transpose(1, 2) for x, offsets in pairs))
        results.append(with_gradients(result, leaves))
    assert_close(*results, check_device=False)


def test_a_nan_stays_in_its_row_or_hole(device):
    values = torch.rand(7, 2, 3).index_fill(0, torch.tensor([2, 6]), torch.nan)
    x = jagged(values.to(device), torch.tensor([0, 3, 5, 7]), torch.tensor([2, 2, 2]))
    got = attend(*[x.transpose(1, 2)] * 3).values().cpu()
    for start in (0, 3, 5):
        row = values[start : start + 2].transpose(0, 1)
        assert_close(got[:, start : start + 2], attend(row, row, row), equal_nan=True)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: x @ x.transpose(1, 2),
        lambda x, w: x.transpose(1, 2) @ w.new_ones(7, 2),
        lambda x, w: torch.bmm(x, w),
        lambda x, w: attend(x, w, w),
        lambda x, w: attend(x, x, x, w),
        lambda x, w: attend(x, x, x.double()),
    ],
)
def test_errors_are_of_the_cpus_type(fn, device):
    kinds = []
    for place in (device, "cpu"):
        values, w = samples(place, (7, 3), (3, 3))
        with pytest.raises((RuntimeError, ValueError)) as caught:
            fn(jagged(values, torch.tensor(OFFSETS)), w)
        kinds.append(caught.type)
    assert kinds[0] is kinds[1]
