"""What a new shape leaves behind."""

import gc

import jax.extend
import torch
import torch.nn.functional as F

from torch_bridge._runtime import computations


def test_a_new_shape_leaves_no_trace_in_jax(device, fixes):
    def traces_after(lengths):
        for length in lengths:
            F.layer_norm(torch.ones(length, 3).to(device), [3])
        gc.collect()
        return sum(type(found) is jax.extend.core.Jaxpr for found in gc.get_objects())

    before = traces_after([41, 42])
    assert traces_after(range(43, 48)) <= before


def test_a_computation_that_was_let_go_comes_back_and_stays(device, fixes, monkeypatch):
    monkeypatch.setattr(computations, "_MOST_NEW", 1)
    monkeypatch.setattr(computations, "_new", type(computations._new)())
    x = torch.randn(37, 3)
    pending = x.to(device).cummax(0).values
    (first,) = computations._new
    x.to(device).cummin(0)
    assert first.loaded is None
    torch.testing.assert_close(pending.cpu(), x.cummax(0).values)

    again = x.to(device).cummax(0).values
    x.to(device).cummin(1)
    assert first.loaded is not None
    torch.testing.assert_close(again.cpu(), x.cummax(0).values)
