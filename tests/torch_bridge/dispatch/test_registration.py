"""A binding is checked against its op's schema as it is registered."""

import pytest
import torch
from torch_xla.debug import metrics

import torch_bridge
from counters import ops_run_on_host
from reference import assert_same
from torch_bridge._dispatch import fix as records
from torch_bridge._dispatch.installation import install

aten = torch.ops.aten


@pytest.fixture
def fix(monkeypatch):
    torch_bridge.disable()
    monkeypatch.setattr(records, "FIXES", {})
    monkeypatch.setattr(records, "_BOUND", set())
    return records.Fix("trial", on_host=True, example=torch.clone)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda self: self, {}, "must take the parameters of aten.cummin.default: self, dim"),
        (lambda self, dim, more: self, {}, "must take the parameters"),
        (lambda self, axis: self, {}, "must take the parameters"),
        (lambda self, dim: self, {"static": ["axis"]}, "has no 'axis'; it has self, dim"),
        (lambda self, dim: self, {"when": lambda axis: True}, "has no 'axis'"),
    ],
)
def test_a_function_that_does_not_fit(function, options, message, fix):
    with pytest.raises(TypeError, match=message):
        fix.lower(aten.cummin.default, **options)(function)
    assert fix.bindings == []


def test_an_op_is_bound_once(fix):
    fix.lower(aten.neg.default)(lambda self: -self)
    with pytest.raises(ValueError, match="bound twice"):
        fix.compose(aten.neg.default)(lambda self: self)


def test_a_decomposition_keeps_an_op_on_the_device(fix, device):
    fix.decompose(aten.renorm.default)
    x = torch.arange(6.0).view(2, 3)
    metrics.clear_counters()
    with install(fix, strict=False):
        assert_same(x.to(device).renorm(2, 0, 3), x.renorm(2, 0, 3))
    assert ops_run_on_host() == []


def test_an_error_names_the_fix_and_keeps_its_type(fix, device):
    @fix.lower(aten.neg.default)
    def _neg(self):
        raise ZeroDivisionError("on purpose")

    message = r"on purpose\n.*fix 'trial'; `enable\(skip=\['trial'\]\)`"
    with install(fix, strict=False), pytest.raises(ZeroDivisionError, match=message):
        torch.ones(2, device=device).neg()
