"""`torch_bridge.ops` shows what its functions take and give."""

import inspect

import torch

import xla_ops
from torch_bridge import ops


def test_signatures_are_those_of_xla_ops_in_torchs_types():
    def shape(fn):
        return [(p.name, p.kind, p.default) for p in inspect.signature(fn).parameters.values()]

    for name in ops.__all__:
        assert shape(getattr(ops, name)) == shape(getattr(xla_ops, name))
        assert "jax." not in str(inspect.signature(getattr(ops, name)))
    cast = inspect.signature(ops.saturating_cast)
    assert cast.parameters["dtype"].annotation is torch.dtype
    assert cast.return_annotation is torch.Tensor


def test_jagged_extremes_are_named_tuples(device):
    values, offsets = torch.tensor([1.0, 7.0, 3.0]).to(device), torch.tensor([0, 2, 3]).to(device)
    largest, smallest = ops.jagged_max(values, offsets), xla_ops.jagged_min([1, 7, 3], [0, 2, 3])
    assert (largest.values.tolist(), largest.indices.tolist()) == ([7, 3], [1, 0])
    assert (smallest.values.tolist(), smallest.indices.tolist()) == ([1, 3], [0, 0])
