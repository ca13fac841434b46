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


@pytest.mark.parametrize(
    "bind",
    [
        lambda fix: fix.compose(aten.neg.default),
        lambda fix: fix.wrap(aten.neg.default),
        lambda fix: fix.wrap(aten.neg.default, key="AutogradXLA"),
        lambda fix: fix.wrap("torch.neg"),
    ],
)
def test_every_way_of_binding_names_the_fix(bind, fix, device):
    bind(fix)(lambda stock, self: 1 / 0)
    with install(fix, strict=False), pytest.raises(ZeroDivisionError, match="fix 'trial'"):
        torch.neg(torch.ones(2, device=device))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x.half() @ x.half(),
        lambda x: x @ x,
        lambda x: x.amax(5),
        lambda x: x + x.T,
        lambda x: torch.bernoulli(x, 2.0),
        lambda x: torch.einsum("ij,jk->ik", x, x),
        lambda x: torch.nn.functional.layer_norm(x, [5]),
        lambda x: torch.autocast("xla")(torch.linalg.vecdot)(x, x.T),
        lambda x: torch.nn.Linear(2, 2).to("nowhere"),
        lambda x: torch.nn.Linear(2, 2)._apply(lambda weight: weight.view(7)),
    ],
)
def test_a_programs_own_mistake_is_not_blamed_on_a_fix(mistake, device, fixes):
    with pytest.raises((RuntimeError, IndexError)) as raised:
        mistake(torch.ones(2, 3, device=device))
    assert "torch_bridge" not in str(raised.value)
