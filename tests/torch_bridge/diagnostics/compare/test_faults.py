"""`compare` names the op, module and line of a fault."""

import math

import pytest
import torch
from torch import nn

import torch_bridge
from torch_bridge import Comparison, assert_matches_cpu, compare

aten = torch.ops.aten
X = torch.linspace(-1, 1, 8).reshape(2, 4)
INFINITE = torch.tensor([1.0, math.inf], dtype=torch.bfloat16)


class Gate(nn.Module):
    def forward(self, x):
        return x.tanh()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.gate = nn.Linear(4, 4), Gate()

    def forward(self, x):
        return self.gate(self.linear(x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.blocks = nn.Linear(4, 4), nn.ModuleList([Block(), Block()])

    def forward(self, x):
        x = self.stem(x).neg()
        for block in self.blocks:
            x = block(x)
        return x


def off_by_one(y):
    return y + 1


def test_fault_in_forward(plant, line_of):
    plant(aten.neg.default, off_by_one)
    report = compare(Model(), X)
    assert not report.ok
    assert not report
    (first,) = report.differences  # the ops after it got wrong inputs, and are not blamed
    assert first is report.first
    assert (first.op, first.module, first.backward) == ("aten.neg.default", "", False)
    assert line_of(first) == "x = self.stem(x).neg()"
    assert (first.kind, first.count, first.fix) == ("value", 8, None)


def test_fault_in_a_nested_module_and_later_ones(plant, line_of):
    plant(aten.tanh.default, off_by_one)
    report = compare(Model(), X)
    assert [(d.op, d.module) for d in report.differences] == [
        ("aten.tanh.default", "blocks.0.gate"),
        ("aten.tanh.default", "blocks.1.gate"),
    ]
    assert line_of(report.first) == "return x.tanh()"


@pytest.mark.parametrize("by_option", [True, False])
def test_fault_in_backward(plant, line_of, by_option):
    plant(aten.tanh_backward.default, off_by_one)
    model = Model()
    assert compare(model, X).ok
    if by_option:
        first = Comparison(backward=True).compare(model, X).first
    else:
        first = compare(lambda x: model(x).sum().backward(), X).first
    assert (first.op, first.module) == ("aten.tanh_backward.default", "blocks.1.gate")
    assert first.backward
    assert line_of(first) == "return x.tanh()"


@pytest.mark.parametrize("index", [..., (slice(None), slice(1, 3))], ids=["whole", "view"])
def test_fault_in_an_in_place_op(plant, line_of, index):
    def program(x):
        y = x.cos()
        y[index].sin_()
        return y * 2

    plant(aten.sin.default, off_by_one)
    (first,) = compare(program, X).differences
    assert (first.op, first.module) == ("aten.sin_.default", None)
    assert line_of(first) == "y[index].sin_()"


def refuse(y):
    raise RuntimeError("no sine today")


@pytest.mark.parametrize(
    ("kind", "spoil"),
    [
        ("nan", lambda y: y * math.nan),
        ("infinity", lambda y: y + math.inf),
        ("dtype", lambda y: y.half()),
        ("shape", lambda y: torch.cat([y, y])),
        ("value", off_by_one),
        ("exception", refuse),
    ],
)
def test_kinds(plant, kind, spoil):
    plant(aten.sin.default, spoil)
    first = compare(torch.sin, X).first
    assert (first.op, first.kind) == ("aten.sin.default", kind)


def test_elements_come_worst_first(plant, device):
    error = torch.tensor([[0, 0.5, 0, 0], [0, 0, 2, 0]])
    plant(aten.sin.default, lambda y: y + error.to(device))
    first = compare(torch.sin, torch.zeros(2, 4)).first
    assert first.count == 2
    assert first.elements == (((1, 2), 0.0, 2.0), ((0, 1), 0.0, 0.5))


def test_a_tie_that_is_picked_twice_is_a_fault(plant):
    plant(aten.topk.default, lambda y: (y[0], y[1] * 0))
    assert compare(torch.topk, torch.ones(8), 2).first.op == "aten.topk.default"


def test_int64_is_compared_exactly(plant):
    plant(aten.bitwise_not.default, off_by_one)
    (element,) = compare(torch.bitwise_not, torch.tensor([2**62])).first.elements
    assert (element.cpu, element.device) == (~(2**62), ~(2**62) + 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_small_fault_in_a_product_is_not_taken_for_rounding(plant, dtype):
    plant(aten.mm.default, lambda y: y * 1.125)
    a, b = torch.randn(8, 256, dtype=dtype), torch.randn(256, 8, dtype=dtype)
    assert compare(torch.mm, a, b).first.op == "aten.mm.default"


def test_tolerances_are_set_by_dtype(plant):
    plant(aten.sin.default, lambda y: y * 1.001)
    assert not compare(torch.sin, X).ok
    assert Comparison(tolerances={torch.float32: (1e-2, 0)}).compare(torch.sin, X).ok
    assert not Comparison(tolerances={torch.float16: (1e-2, 0)}).compare(torch.sin, X).ok


def test_a_stock_fault_names_its_fix():
    assert compare(torch.nan_to_num, INFINITE).first.fix == "nan_to_num"
    assert compare(torch.nan_to_num, INFINITE).first.kind == "infinity"  # the fixes are still off
    with torch_bridge.enabled():
        assert compare(torch.nan_to_num, INFINITE).ok


def test_a_stock_exception_names_its_fix():
    report = compare(torch.nan_to_num, X, nan=-math.inf, posinf=math.inf, neginf=-math.inf)
    assert (report.first.kind, report.first.fix) == ("exception", "nan_to_num")


def test_stock_layer_norm_is_named_as_one_op():
    model = nn.Sequential(nn.Identity(), nn.LayerNorm(4)).half()
    x = torch.tensor([[600, -480, 1, 2]], dtype=torch.float16)
    first = compare(model, x).first
    assert (first.op, first.module) == ("aten.native_layer_norm.default", "1")
    assert first.fix == "layer_norm"
    with torch_bridge.enabled():
        assert Comparison(backward=True).compare(model, x).ok


def test_a_fix_that_does_not_help_is_not_offered():
    # With no tolerance, rounding alone is a difference, and no fix removes that.
    exact = Comparison(tolerances={torch.float32: (0, 0)})
    first = exact.compare(nn.LayerNorm(64), torch.randn(16, 64)).first
    assert (first.op, first.fix) == ("aten.native_layer_norm.default", None)


def test_host_fallbacks_are_listed(line_of):
    def program(x):
        return x.isposinf()

    report = compare(program, INFINITE)
    assert report.ok
    (fallback,) = report.fallbacks
    assert (fallback.op, fallback.count, fallback.fix) == ("aten.isposinf.default", 1, "isposinf")
    assert line_of(fallback) == "return x.isposinf()"
    with torch_bridge.enabled():
        assert compare(program, INFINITE).fallbacks == ()


@torch.library.custom_op("compared::twice", mutates_args=(), device_types="cpu")
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


@torch.library.custom_op("compared::double_", mutates_args=["x"], device_types="cpu")
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


@pytest.mark.usefixtures("fixes")
def test_custom_ops_on_the_host_are_listed(line_of):
    def program(x):
        y = twice(x)
        double_(y)
        return y

    report = compare(program, X)
    assert report.ok
    assert [(f.op, f.count, line_of(f)) for f in report.fallbacks] == [
        ("compared.twice.default", 1, "y = twice(x)"),
        ("compared.double_.default", 1, "double_(y)"),
    ]


def test_a_branch_on_the_device_shows_in_the_outputs():
    first = compare(lambda x: {"y": [x, x + x.is_xla]}, X).first
    assert (first.op, first.kind) == ("output['y'][1]", "value")


def test_an_error_on_one_side_only(line_of):
    def program(x):
        if x.is_xla:
            raise KeyError("only here")

    first = compare(program, X).first
    assert first.kind == "exception"
    assert line_of(first) == 'raise KeyError("only here")'


def test_assert_matches_cpu_fails_with_the_report(plant):
    model = Model()
    assert assert_matches_cpu(model, X) is None
    plant(aten.tanh.default, off_by_one)
    with pytest.raises(AssertionError) as failure:
        assert_matches_cpu(model, X)
    assert str(failure.value) == str(compare(model, X))
    assert "blocks.0.gate" in str(failure.value)
