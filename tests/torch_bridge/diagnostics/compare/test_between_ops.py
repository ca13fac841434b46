"""`compare` finds what no deterministic op shows: ties, random ops and whole programs."""

import math

import pytest
import torch
import torch_xla
from torch import nn

import torch_bridge
from torch_bridge import Comparison, Difference, Report, compare
from torch_bridge._switch import all_fixes

aten = torch.ops.aten
X = torch.linspace(1, 2, 64)
TOKENS = torch.tensor([0, 2])


def tied_model():
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3, bias=False))
    model[1].weight = model[0].weight
    return model


def test_weights_that_a_move_unties(device):
    model, target = tied_model(), "torch.nn.Module._apply"
    fixes = (name for name, fix in all_fixes().items() for p in fix.patches if p.target == target)
    report = compare(lambda tokens: model(tokens), TOKENS)
    (tie,) = report.differences
    assert (type(report), type(tie)) == (Report, Difference)
    assert (tie.kind, tie.module, tie.fix) == ("tie", "model.1", next(fixes, None))
    assert "model.0.weight and model.1.weight are one parameter" in str(report)
    assert model[1].weight is model[0].weight
    with torch_bridge.enabled():
        keeps_ties = len(list(tied_model().to(device).parameters())) == 1
        assert compare(model, TOKENS).ok == keeps_ties


def test_ties_that_are_safe(device):
    moved, shared = tied_model().to(device), nn.Linear(64, 64)
    moved[1].weight = moved[0].weight
    assert compare(moved, TOKENS).ok
    assert compare(tied_model().requires_grad_(False), TOKENS).ok
    assert compare(nn.Sequential(shared, shared), X).ok


def test_a_difference_between_ops_names_its_fix():
    def program(x, y):  # two graphs with the same ops, which stock takes for one
        p, q = -x, -y
        return [torch.cat([p, q, last]).cpu() for last in (p, q)]

    first = compare(program, X, X + 1).first
    assert (first.op, first.fix) == ("output[1]", "read_back")


def test_checking_op_by_op_makes_no_such_pair_of_its_own():
    def program(x, y):
        return torch.cat([x, y, x]) - torch.cat([x, y, y])

    assert compare(program, X[:7], X[7:14]).ok


@pytest.mark.parametrize("enabled", [False, True])
def test_outputs_are_compared_unless_autocast_is_on(enabled):
    def program(x):
        with torch.autocast(x.device.type, torch.bfloat16, enabled=enabled):
            return x[None] @ x[:, None] + 100 * x.is_xla

    report = compare(program, X)
    assert report.ok == enabled
    assert ("autocast" in str(report)) == enabled


@pytest.mark.parametrize(
    ("kind", "spoil"),
    [
        ("scale", lambda y: y * 2),
        ("scale", torch.zeros_like),
        ("nan", lambda y: y * math.nan),
        ("infinity", lambda y: y + math.inf),
        ("dtype", lambda y: y.half()),
    ],
)
def test_a_faulty_random_op(plant, line_of, tmp_path, kind, spoil):
    def program(x):
        return torch.normal(x, 0.1)

    plant(aten.normal.Tensor_float, spoil)
    report = compare(program, X)
    assert (report.first.op, report.first.kind) == ("aten.normal.Tensor_float", kind)
    assert line_of(report.first) == "return torch.normal(x, 0.1)"
    with pytest.raises(ValueError, match="is random"):
        report.write_script(tmp_path / "repro.py")


def test_compiled_dropout_that_is_nine_times_too_large():
    model = torch.compile(nn.Dropout(0.1), backend="openxla")
    first = compare(model, X).first
    assert (first.op, first.kind) == ("output", "scale")


def seeded(x):
    torch.manual_seed(0)
    torch_xla.manual_seed(0)
    return torch.rand(6, device=x.device).unbind()


@pytest.mark.parametrize(
    "program",
    [
        lambda x: nn.functional.dropout(x[:1], 0.5) * x,
        lambda x: x * torch.randn((), device=x.device).mul(5).exp(),
        lambda x: torch.empty_like(x).uniform_() * x,
        lambda x: (seeded(x), x * 2),
    ],
    ids=["all or nothing", "heavy tail", "in place", "seeded"],
)
def test_sound_random_programs_raise_no_alarm(program):
    report = Comparison(backward=True).compare(program, X.clone().requires_grad_())
    assert report.ok, report
