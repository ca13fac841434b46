"""`copy_` from the host, batch norm's writes, and `copy.copy`."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
import torch_xla

from reference import assert_same

pytestmark = pytest.mark.usefixtures("fixes")

SOURCES = {
    "row": torch.tensor([1, 2, 3]),
    "column": torch.tensor([[1.5], [2.5]], dtype=torch.float64),
    "0-d": torch.tensor(True),
    "with gaps": torch.arange(6.0)[::2],
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=list(SOURCES))
def test_a_copy_from_the_host_broadcasts(source, device):
    def written(device):
        whole, part = torch.zeros(2, 3).to(device), torch.zeros(4, 3).to(device)
        part[1:3] = source
        part[::2].copy_(source)
        return whole.copy_(source), whole.sum(0), part

    assert_same(written(device), written("cpu"))


@pytest.mark.parametrize("shape", [(2,), (3, 2), (1, 2, 3)])
def test_a_copy_from_the_host_must_fit(shape, device):
    with pytest.raises(RuntimeError, match=r"size|shape"):
        torch.zeros(2, 3).to(device).copy_(torch.ones(shape))


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("norm", [F.batch_norm, F.instance_norm])
def test_running_statistics_reach_their_aliases(norm, mode, device):
    def statistics(device):
        x = torch.arange(12.0).view(2, 2, 3).square().to(device)
        means, variance = torch.zeros(4).to(device), torch.ones(2).to(device)
        last = variance[1:]
        for _ in range(2):
            with mode():
                norm(x, means[1:3], variance, None, None, True)
            torch_xla.sync()
        return means, variance, last

    assert_same(statistics(device), statistics("cpu"))


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x,
        lambda x: x[:, 1:],
        lambda x: x.requires_grad_(),
        lambda x: x.as_subclass(Tagged),
        torch.nn.Parameter,
    ],
)
def test_a_shallow_copy_shares_memory_and_attributes(make, device):
    def outcome(device):
        first = make(torch.ones(2, 3).to(device))
        first.notes = []
        second = copy.copy(first)
        with torch.no_grad():
            second.add_(1)
        facts = type(second), second.requires_grad, second.is_leaf, second.notes is first.notes
        return facts, second.device == first.device, first.tolist(), second.tolist()

    assert outcome(device) == outcome("cpu")
