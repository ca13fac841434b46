"""A fix is named only if it is the one that helps."""

import pytest
import torch

from torch_bridge import Comparison, compare
from torch_bridge._dispatch.fix import FIXES, Fix
from torch_bridge._dispatch.kernels import torch_autograd
from torch_bridge._switch import all_fixes

aten = torch.ops.aten


@pytest.fixture
def bystander():
    """The first of all fixes, which does nothing."""
    others = dict(all_fixes())
    FIXES.clear()
    fix = Fix("bystander", "has no fault", example=torch.neg)
    FIXES.update(others)
    yield fix
    del FIXES[fix.name]


def test_a_fix_that_only_wraps_the_op(bystander):
    bystander.wrap(aten.isposinf.default)(lambda stock, self: stock(self))
    bystander.wrap(aten.nan_to_num.default)(
        lambda stock, self, nan, posinf, neginf: stock(self, nan, posinf, neginf)
    )
    x = torch.tensor([torch.inf], dtype=torch.bfloat16)
    report = compare(lambda x: (x.nan_to_num(), x.isposinf()), x)
    assert (report.first.fix, report.fallbacks[0].fix) == ("nan_to_num", "isposinf")


@pytest.mark.parametrize(
    ("rule", "named"),
    [(torch_autograd, None), (lambda self: self.sinh() / self.cosh(), "bystander")],
)
def test_a_fix_of_the_forward_op(bystander, spoiled, rule, named):
    bystander.wrap(aten.tanh.default, key="AutogradXLA")(rule)
    with spoiled(aten.tanh_backward.default, lambda y: y + 1):
        first = Comparison(backward=True).compare(torch.tanh, torch.ones(2).requires_grad_()).first
    assert (first.op, first.fix) == ("aten.tanh_backward.default", named)


def test_a_fix_that_leaves_this_dtype_on_the_host():
    fixes = [compare(torch.mode, torch.ones(3, dtype=t)).fallbacks[0].fix for t in (int, float)]
    assert fixes == ["mode", None]
