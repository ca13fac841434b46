"""A binding is checked against its op's schema as it is registered."""

import pytest
import torch

import torch_bridge
from torch_bridge._dispatch import fix as records
from torch_bridge._dispatch.rules import install

aten = torch.ops.aten


@pytest.fixture
def fix(monkeypatch):
    torch_bridge.disable()
    monkeypatch.setattr(records, "FIXES", {})
    monkeypatch.setattr(records, "_COMPUTED", set())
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


def test_an_error_names_the_fix_and_keeps_its_type(fix, device):
    @fix.lower(aten.neg.default)
    def _neg(self):
        raise ZeroDivisionError("on purpose")

    message = r"on purpose\n.*fix 'trial'; `enable\(skip=\['trial'\]\)`"
    with install(fix, strict=False), pytest.raises(ZeroDivisionError, match=message):
        torch.ones(2, device=device).neg()
