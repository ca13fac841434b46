"""Jagged tensors on the XLA device against torch on the CPU, one dense row at a time."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
import torch_xla
from hypothesis import given
from hypothesis import strategies as st
from torch.nested import nested_tensor_from_jagged as jagged
from torch.nested._internal import ops as torch_jagged
from torch.testing import assert_close
from torch_xla.debug import metrics

import torch_bridge
from counters import ops_run_on_host
from torch_bridge._dispatch.dtypes import REALS
from torch_bridge._dispatch.examples import edge_values

INF = math.inf
EXTREMES = ["amax", "amin", "argmax", "argmin", "max", "min"]
DIFFERENTIABLE = ["amax", "amin", "max", "min", "sum", "mean", "softmax"]
OFFSETS, LENGTHS = torch.tensor([0, 1, 4, 7]), torch.tensor([1, 2, 2])


@pytest.fixture(autouse=True)
def _stays_on_the_device(fixes):
    metrics.clear_all()
    yield
    assert ops_run_on_host() == []


def sample(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def parts(result):
    return list(result) if isinstance(result, tuple) else [result]


def dense(tensor):
    return tensor.values() if tensor.is_nested else tensor


def fetch(tensors):
    """The tensors on the CPU, computed in one graph."""
    tensors = [dense(tensor).detach() for tensor in tensors]
    torch_xla.sync()
    return [tensor.cpu() for tensor in tensors]


def on_row(name, row):
    if name.startswith("arg") and row.dtype == torch.bool:
        row = row.byte()
    if len(row):
        return parts(getattr(row, name)(0))
    if row.dtype == torch.bool:
        limits = False, True
    elif row.is_floating_point():
        limits = -INF, INF
    else:
        limits = torch.iinfo(row.dtype).min, torch.iinfo(row.dtype).max
    return on_row(name, torch.full((1, *row.shape[1:]), limits["min" in name], dtype=row.dtype))


def assert_extremes_match(values, offsets, device):
    x = jagged(values.to(device), offsets.to(device))
    got = fetch(part for name in EXTREMES for part in parts(getattr(x, name)(1)))
    rows = [values[start:end] for start, end in itertools.pairwise(offsets)]
    results = (zip(*(on_row(name, row) for row in rows), strict=True) for name in EXTREMES)
    want = [torch.stack(part) for result in results for part in result]
    assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", REALS, ids=str)
def test_extremes_at_the_edges(dtype, device):
    values = edge_values(dtype)
    values = torch.cat([values, ~values if not values.is_floating_point() else -values]).flatten()
    offsets = torch.tensor([0, 0, 6, 12, 12, 18, 24, 26, 30, 36, 42, 48, 48], dtype=torch.int32)
    assert_extremes_match(values, offsets, device)


@given(
    elements=st.lists(st.integers(-3, 3), min_size=10, max_size=10),
    offsets=st.lists(st.integers(0, 10), min_size=5, max_size=5),
)
def test_any_rows_of_large_integers(elements, offsets, device):
    values = torch.tensor(elements)[:, None] + torch.tensor([2**60, -(2**60)])
    assert_extremes_match(values, torch.tensor(sorted(offsets)), device)


@pytest.mark.parametrize(
    ("ragged", "dim", "keepdim", "holes"),
    [(1, 1, False, False), (2, -2, True, True), (1, 3, True, True), (2, 1, False, False)],
)
def test_results_and_gradients(ragged, dim, keepdim, holes, device):
    values, lengths = sample(7, 2, 3), LENGTHS if holes else OFFSETS.diff()
    spans = [slice(start, start + n) for start, n in zip(OFFSETS, lengths.tolist(), strict=False)]
    inside = torch.cat([torch.arange(7)[span] for span in spans])
    values[[i for i in range(7) if i not in inside]] = math.nan
    axis, got, want = dim % 4 - 1, [], []
    for name in [*DIFFERENTIABLE, "argmax", "argmin"]:
        options = {} if name == "softmax" else {"keepdim": keepdim}
        leaf, xla_leaf = values.clone().requires_grad_(), values.to(device).requires_grad_()
        x = jagged(xla_leaf.movedim(0, ragged - 1), OFFSETS, LENGTHS if holes else None, ragged)
        rows = [leaf[span].movedim(0, ragged - 1) for span in spans]
        by_row = zip(*(parts(getattr(row, name)(axis, **options)) for row in rows), strict=True)
        for result, expected in zip(parts(getattr(x, name)(dim, **options)), by_row, strict=True):
            if result.is_nested:
                at = result._ragged_idx - 1
                result = result.values().index_select(at, inside.to(device))
                expected = torch.cat(expected, at)
            else:
                expected = torch.stack(expected)
            got.append(result)
            want.append(expected)
            if expected.requires_grad:
                weights = sample(*expected.shape)
                got += torch.autograd.grad(result, xla_leaf, weights.to(device))
                want += torch.autograd.grad(expected, leaf, weights)
    assert_close(fetch(got), want)


@pytest.mark.parametrize("holes", [False, True])
def test_reductions_across_the_batch(holes, device):
    values, inside = sample(7, 2), [0, 1, 2, 4, 5] if holes else [*range(7)]
    values[[3, 6]] *= 100
    leaf, xla_leaf = values.clone().requires_grad_(), values.to(device).requires_grad_()
    x, kept = jagged(xla_leaf, OFFSETS, LENGTHS if holes else None), leaf[inside]
    got = [x.sum(), x.mean(), x.max(), x.min(), x.amin(), x.amax((0, 1)), x.mean((1, 0), True)]
    want = [kept.sum(), kept.mean(), kept.max(), kept.min(), kept.amin(), kept.amax(0)]
    want.append(kept.mean(0)[None, None])
    got += torch.autograd.grad(sum(result.sum() for result in got), xla_leaf)
    want += torch.autograd.grad(sum(result.sum() for result in want), leaf)
    assert_close(fetch(got), want)


def test_dtype_options_and_a_repeated_dim(device):
    values = torch.arange(7, dtype=torch.int8) * 20
    results = [
        (x.sum((1, -1)), x.sum(1, dtype=torch.float16), x.mean(1), x.mean(1, dtype=torch.float64))
        for x in (jagged(values, OFFSETS), jagged(values.to(device), OFFSETS))
    ]
    assert_close(fetch(results[1]), list(results[0]))


def test_ways_to_build(device):
    rows = [sample(2, 3), sample(0, 3), sample(1, 3)]
    moved, lengths = [row.to(device) for row in rows], torch.tensor([2, 0, 1])
    built = [
        torch.nested.nested_tensor(moved, layout=torch.jagged),
        torch.nested.nested_tensor(rows, layout=torch.jagged, device=device),
        torch.nested.nested_tensor(rows, layout=torch.jagged).to(device),
        torch.nested.as_nested_tensor(moved, layout=torch.jagged),
        jagged(torch.cat(moved), lengths=lengths),
        jagged(torch.cat(moved), lengths=lengths.to(device)),
    ]
    assert {x.device for x in built} == {device}
    sums = torch.stack([row.sum(0) for row in rows])
    assert_close(fetch(x.sum(1) for x in built), [sums] * len(built))
    assert_close(built[0].cpu().unbind(), tuple(rows))


def test_gradients_reach_what_it_was_built_from(device):
    row = torch.tensor([1.0, 5.0]).to(device).requires_grad_()
    torch.nested.as_nested_tensor([row, row[:1]], layout=torch.jagged).amax(1).sum().backward()
    leaf = torch.nested.nested_tensor(
        [[1.0, 5.0], [2.0]], layout=torch.jagged, device=device, requires_grad=True
    )
    leaf.mean(1).sum().backward()
    assert [grad.tolist() for grad in fetch([row.grad, leaf.grad])] == [[1, 1], [0.5, 0.5, 1]]


def test_tensors_from_the_same_host_offsets_combine(device):
    ones = torch.ones(7).to(device)
    assert (jagged(ones, OFFSETS) + jagged(ones, OFFSETS)).sum(1).tolist() == [2, 6, 6]


@pytest.mark.parametrize("padding", [2**63 - 1, 1 - 2**60])
def test_padding_is_exact(padding, device):
    x = jagged(torch.arange(7).to(device), OFFSETS, LENGTHS, max_seqlen=2)
    want = [[0, padding], [1, 2], [4, 5]]
    assert x.to_padded_tensor(padding).tolist() == want
    assert torch.nested.to_padded_tensor(input=x, padding=padding).tolist() == want


@pytest.mark.parametrize("size", [None, (3, 2, 2), (3, 5, 2)])
def test_padded_shape_and_gradient(size, device):
    leaf, xla_leaf = sample(7, 2).requires_grad_(), sample(7, 2).to(device).requires_grad_()
    got = jagged(xla_leaf, OFFSETS).to_padded_tensor(-INF, size)
    want = jagged(leaf.detach(), OFFSETS).to_padded_tensor(-INF, size)
    kept = torch.isin(leaf, want).float()
    assert_close(fetch([got, *torch.autograd.grad(got.sum(), xla_leaf)]), [want, kept])


def test_padding_a_transposed_tensor(device):
    x = jagged(sample(7, 2), OFFSETS, max_seqlen=3)
    got = x.to(device).transpose(1, 2).to_padded_tensor(9)
    assert_close(got.cpu(), x.transpose(1, 2).to_padded_tensor(9))


def layers(values, weight, offsets):
    x = F.layer_norm(F.linear(jagged(values, offsets), weight, weight[0]), [3])
    x = (x * weight[1]).clamp(min=-0.5) + weight[:, None]
    return torch.where(x > 0, x, 0.25).to_padded_tensor(0, (3, 3, 3))


def test_dense_operands(device):
    results = []
    for place in ("cpu", device):
        leaves = [sample(n, 3).double().to(place).requires_grad_() for n in (7, 3)]
        result = layers(*leaves, OFFSETS.to(place))
        results.append([result, *torch.autograd.grad(result.square().sum(), leaves)])
    assert_close(fetch(results[1]), results[0])
    metrics.clear_all()  # stock torch_xla runs layer_norm's backward on the host


def test_inference_mode(device):
    x = jagged(sample(7, 2).to(device), OFFSETS).transpose(1, 2)
    want = fetch([x.amax(2, True), x.softmax(2), x.sum(1), x.to_padded_tensor(0)])
    with torch.inference_mode():
        got = [x.amax(2, True), x.softmax(2), x.sum(1), x.to_padded_tensor(0)]
        assert_close(fetch(got), want)
        assert jagged(torch.ones(7).to(device), OFFSETS).sum(1).tolist() == [1, 3, 3]


def test_compile(device):
    def pool(values, x):
        built = jagged(values * 2, x.offsets())
        return (built - x).softmax(1).amax(1) + 1

    results = []
    for fn in (pool, torch.compile(pool, backend="openxla")):
        leaf = sample(7, 2).to(device).requires_grad_()
        result = fn(leaf, jagged(sample(7, 2).to(device), OFFSETS))
        results.append(fetch([result, *torch.autograd.grad(result.sum(), leaf)]))
    assert_close(*results)


def test_new_offsets_do_not_recompile(device):
    values, compilations = sample(7, 5).to(device), []
    for offsets in ([0, 1, 4, 7], [0, 7, 7, 7], [0, 2, 3, 6]):
        x = jagged(values, torch.tensor(offsets).to(device))
        fetch([x.amax(1), x.mean(1), x.softmax(1)])
        compilations.append(metrics.metric_data("CompileTime")[0])
    assert len(set(compilations)) == 1


@pytest.mark.parametrize(
    ("offsets", "error", "message"),
    [
        ([0, 5, 3], ValueError, "sorted offsets"),
        ([0, 3, 8], ValueError, "out of range"),
        ([0.0, 7.0], TypeError, "integer offsets"),
    ],
)
def test_bad_offsets_on_the_host(offsets, error, message, device):
    with pytest.raises(error, match=message):
        jagged(torch.ones(7).to(device), torch.tensor(offsets))
    with pytest.raises(error, match=message):
        jagged(torch.ones(7), torch.tensor(offsets)).to(device)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda x: x.sum(0), RuntimeError),
        (lambda x: x.sum((1, 2)), RuntimeError),
        (lambda x: x.amax(3), IndexError),
        (lambda x: x.softmax(0), RuntimeError),
        (lambda x: x.long().softmax(1), RuntimeError),
        (lambda x: x.long().to_padded_tensor(-INF), RuntimeError),
        (lambda x: x.half().to_padded_tensor(1e6), RuntimeError),
        (lambda x: x.to_padded_tensor(0, (3, -1, 2)), RuntimeError),
    ],
)
def test_rejects_what_the_cpu_rejects(call, error, device):
    x = jagged(sample(7, 2), OFFSETS)
    for tensor in (x, x.to(device)):
        with pytest.raises(error):
            call(tensor)


def cpu_behaviour():
    leaf = sample(7, 2).requires_grad_()
    x = jagged(leaf, OFFSETS)
    strided = torch.nested.as_nested_tensor([leaf[:2], leaf[2:]])
    results = [x.amax(1), x.argmin(1), x.mean(1), x.softmax(1).values(), x.max(2).values.values()]
    results += [strided.softmax(1).sum(-1, keepdim=True).to_padded_tensor(0), x[1]]
    results += [layers(sample(7, 3), sample(3, 3), OFFSETS), x.to_padded_tensor(1)]
    results += torch.autograd.grad(sum(r.sum() for r in (results[4], *results[-3:])), leaf)
    with pytest.raises(TypeError, match="finfo"):
        x.long().amax(1)
    return results


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_the_cpu_is_untouched_and_disable_restores_stock(device):
    with torch_bridge.enabled(only=[]):
        before = cpu_behaviour()
        assert torch_jagged.lookup_jagged.__module__ == torch_jagged.__name__
        assert torch_jagged.jagged_torch_function.__module__ == torch_jagged.__name__
        with pytest.raises(AttributeError, match="expect_size"):
            jagged(torch.ones(7).to(device), OFFSETS.to(device))
    assert_close(cpu_behaviour(), before, rtol=0, atol=0)


def test_functions_of_values_and_offsets_compile_whole(device):
    amax = torch.compile(torch_bridge.ops.jagged_amax, backend="openxla", fullgraph=True)
    assert amax(torch.arange(7).to(device), OFFSETS.to(device)).tolist() == [0, 3, 6]
