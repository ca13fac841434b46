"""Clipping as one node, against the CPU."""

import math

import pytest
import torch
import torch_xla
from torch.nn import utils
from torch.testing import assert_close

from counters import count
from torch_bridge._runtime import xla

pytestmark = pytest.mark.usefixtures("fixes")
HALVES = [torch.bfloat16] * 3


def with_gradients(place, dtypes, first=1.0):
    torch.manual_seed(0)
    params = []
    for shape, dtype in zip([(), (0,), (8, 8)], dtypes, strict=True):
        params.append(torch.zeros(shape, dtype=dtype).to(place).requires_grad_())
        grad = torch.randn(shape) if shape else torch.tensor(first)
        params[-1].grad = grad.to(dtype).to(place)
    return params


@pytest.mark.parametrize(
    ("dtypes", "first"),
    [
        (HALVES, 1.0),
        (HALVES, math.nan),
        (HALVES, math.inf),
        ([torch.float16, torch.float32, torch.bfloat16], 1.0),
        ([torch.float64] * 3, 1.0),
    ],
)
def test_each_clip_is_one_node(dtypes, first, device):
    def program(place):
        params = with_gradients(place, dtypes, first)
        norm = utils.clip_grad_norm_(iter(params), 1.7)
        utils.clip_grad_value_(params, 0.3)
        return [norm, *(param.grad for param in params)]

    got = program(device)
    nodes = [line for line in xla.graph_text(got).splitlines() if "(%" in line]
    assert len(nodes) == 2
    torch_xla.sync()
    assert_close(got, program("cpu"), check_device=False, equal_nan=True)


def test_a_new_limit_compiles_nothing(device):
    for limit in (1.7, 0, 1, 100.0, math.inf):
        before = count("CompileTime")
        got, want = (with_gradients(place, HALVES) for place in (device, "cpu"))
        for params in (got, want):
            utils.clip_grad_norm_(params, limit)
        torch_xla.sync()
        assert limit == 1.7 or count("CompileTime") == before
        assert torch.equal(got[2].grad.cpu(), want[2].grad)


@pytest.mark.parametrize("rows", [(0, 1), (0, 0)])
def test_gradients_that_are_rows_of_one_tensor(rows, device):
    def program(place):
        bucket = torch.arange(6.0).view(2, 3).to(place)
        params = [torch.zeros(3).to(place).requires_grad_() for _ in rows]
        for param, row in zip(params, rows, strict=True):
            param.grad = bucket[row]
        return utils.clip_grad_norm_(params, 1.0), utils.clip_grad_norm_(params[1], 0.1), bucket

    assert_close(program(device), program("cpu"), check_device=False)


def test_a_norm_that_is_not_finite_can_raise(device):
    with pytest.raises(RuntimeError, match="non-finite"):
        utils.clip_grad_norm_(with_gradients(device, HALVES, math.inf), 1, error_if_nonfinite=True)
