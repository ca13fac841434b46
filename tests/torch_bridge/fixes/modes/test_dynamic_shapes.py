"""Tensors with a dynamic dimension, beside tensors without."""

import pytest
import torch
import torch_xla

from torch_bridge._dispatch.rules import suspended_by
from torch_bridge._runtime import xla

pytestmark = pytest.mark.usefixtures("fixes")


def marked(device):
    x = xla.upload(torch.ones(4, 2), device)
    xla.mark_dynamic(x, 0)
    return x


def test_other_tensors_keep_their_fixes(device):
    x, other = marked(device), torch.full((4, 2), -torch.inf).to(device)
    assert (other * 2).amax(0).tolist() == [-torch.inf] * 2
    assert "-> tensor<?x2x" in xla.stablehlo_text([(x + other.amax(0)).relu()])


def test_a_result_is_dynamic_after_the_marked_tensor_has_gone(device):
    y = marked(device).abs()
    assert "-> tensor<?x2x" in xla.stablehlo_text([y.relu().relu()])
    del y
    torch_xla.sync()
    assert not suspended_by
