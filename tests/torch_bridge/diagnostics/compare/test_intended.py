"""`compare` passes over the answers that are ours by intent, and still checks those ops."""

import math

import pytest
import torch
import torch.nn.functional as F

import torch_bridge
from architectures import model_and_inputs
from torch_bridge import Comparison, compare

aten = torch.ops.aten
NAN = torch.full((40,), math.nan)


@pytest.fixture(scope="module", autouse=True)
def _fixes():
    with torch_bridge.enabled():
        yield


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def grouped(left, right):
    return aten._grouped_mm.default, (noise(*left), noise(*right), torch.tensor([1, 3]).int())


CALLS = {
    "histc": (aten.histc.default, (torch.tensor([0, 3, 3, 1, 9]).int(), 4, 0, 3)),
    "unset rows": grouped((8, 4), (2, 4, 4)),
    "unaligned rows": grouped((5, 3), (2, 3, 3)),
    "unset columns": grouped((2, 3, 3), (3, 5)),
    "grouped sums": grouped((3, 5), (5, 3)),
    "grid_sample": (
        aten.grid_sampler_2d.default,
        (noise(1, 1, 99, 99).bfloat16(), noise(1, 4, 4, 2).bfloat16() / 3, 0, 0, False),
    ),
    "gradient at NaN": (aten.hardtanh_backward.default, (torch.ones(40), NAN, -1, 1)),
}


@pytest.mark.parametrize("name", CALLS)
def test_our_answer_passes_and_another_does_not(spoiled, name):
    op, arguments = CALLS[name]
    report = compare(op, *arguments)
    assert report.ok, report
    assert not report.notes  # the outputs were compared too
    with spoiled(op, lambda y: y + 2):
        report = compare(op, *arguments)
    assert (report.first.op, report.first.kind) == (str(op), "value")
    with pytest.raises(ValueError, match="no single answer"):
        report.write_script("unwritten.py")


def test_a_cast_is_checked_where_it_is_defined(spoiled):
    x = torch.tensor([math.nan, math.inf, 3e9, -2.5])
    assert compare(lambda x: x.int(), x).ok
    with spoiled(aten._to_copy.default, lambda y: y - 1 if y.is_xla and y.itemsize == 8 else y):
        assert compare(lambda x: x.long(), x).first.count == 2


@pytest.mark.parametrize("op", [lambda x: x.kthvalue(9), lambda x: x.topk(9, sorted=False)])
def test_ties_and_orders(op):
    report = compare(op, noise(3, 40).round())
    assert report.ok, report
    assert "the device chose other ties" in report.notes[0]


@pytest.mark.parametrize("op", [aten.median.dim, aten.mode.default])
def test_only_an_index_of_an_equal_value_is_a_tie(spoiled, op):
    with spoiled(op, lambda pair: (pair[0], pair[1] * 0)):
        assert compare(op, torch.tensor([[1, 1, 1, 2]]), 1).ok
        assert compare(op, torch.tensor([[2, 1, 1, 1]]), 1).first.op == str(op)


def test_jagged_int64_extremes(spoiled):
    def program(values, offsets):
        return torch.nested.nested_tensor_from_jagged(values, offsets).amax(1).neg()

    inputs = torch.tensor([[2**60 + 1], [3], [5]]), torch.tensor([0, 2, 3])
    report = compare(program, *inputs)
    assert report.ok, report
    with spoiled(aten.neg.default, lambda y: y + 1):
        assert compare(program, *inputs).first.op == "aten.neg.default"


def test_a_fault_of_the_whole_program_after_histc():
    def program(x):
        return F.pad(x.histc(4, 0, 3), (0, 1), value=int(x.is_xla))

    assert compare(program, torch.arange(4)).first.op == "output"


@pytest.mark.slow
def test_a_mixture_of_experts(spoiled):
    pytest.importorskip("transformers", minversion="5")
    model, inputs = model_and_inputs("mixtral")
    with spoiled(aten.silu.default, lambda y: y * 1.5):
        report = Comparison(backward=True).compare(lambda: model(**inputs).loss)
    assert [(found.op, found.module) for found in report.differences] == [
        ("aten.silu.default", f"model.layers.{layer}.mlp.experts.act_fn") for layer in (0, 1)
    ]
    report = compare(lambda: model(**inputs).loss)
    assert report.ok, report


@pytest.mark.slow
def test_torchvisions_ops(spoiled, device):
    ops = pytest.importorskip("torchvision.ops")
    boxes = torch.tensor([[0, 3.3, 5.7, 41.2, 37.9]])
    features = noise(1, 2, 48, 48)
    for dtypes in [(torch.float16,) * 2, (torch.bfloat16,) * 2, (torch.bfloat16, torch.float32)]:
        inputs = features.to(dtypes[0]).requires_grad_(), boxes.to(dtypes[1]), 3
        report = Comparison(backward=True).compare(ops.roi_align, *inputs)
        assert report.ok, report
    with spoiled(torch.ops.torchvision.roi_align.default, lambda y: y + 1):
        assert compare(ops.roi_align, *inputs).first.kind == "value"
    report = compare(ops.roi_align, features, boxes + 1e6, 3)
    assert "skipped (torchvision.roi_align.default)" in report.notes[0]
    with torch_bridge.watch_nonfinite() as watch:
        ops.roi_align((features * math.inf).to(device), boxes.to(device), 3)
    assert watch.first.op == "torchvision.roi_align.default"
