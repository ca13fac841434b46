"""Slices, views and small tensors, in forms that OpInfo lacks."""

import itertools

import pytest
import torch

from reference import assert_same

pytestmark = pytest.mark.usefixtures("fixes")


def on_both(program, device):
    def run(where):
        x = torch.arange(12.0).view(3, 4).to(where).requires_grad_()
        result = program(x * 1)
        return result, torch.autograd.grad(result.square().sum(), x)

    assert_same(run(device), run("cpu"))


def test_every_slice_reads_and_writes(device):
    bounds = [None, -7, -4, -1, 0, 2, 7]

    def program(x):
        parts = []
        for start, end, step in itertools.product(bounds, bounds, (1, 3)):
            written = x.clone()
            written[:, start:end:step] *= 2
            parts += [x[:, start:end:step], written]
        return torch.cat(parts, 1)

    on_both(program, device)


def written_through_as_strided(x):
    x[1:].as_strided((2,), (3,)).mul_(5)
    return x


def indexed_write(x):
    x[torch.tensor([True, False, True]).to(x.device), torch.tensor([0, 3]).int().to(x.device)] = -1
    return x


def index(x, *values):
    return torch.tensor(values, dtype=torch.int64).to(x.device)


@pytest.mark.parametrize(
    "program",
    [
        lambda x: x[1].as_strided((2,), (2,)),
        lambda x: x.split(2)[1].as_strided((2, 2), (1, 2)),
        lambda x: x.T[1:].as_strided((3,), (2,)),
        lambda x: x[2:].as_strided((2,), (1,), 1),
        written_through_as_strided,
        indexed_write,
        lambda x: x.view(2, 3, 2)[index(x, -2, 1), 1:, index(x, 1, 0)],
        lambda x: x.view(2, 3, 2)[:, 1:].index_put([index(x, 1)], x[0, :2]),
        lambda x: x.index_fill_(-1, index(x, -1, 1), 7),
        lambda x: x.index_fill(0, index(x), x[0, 1]),
        lambda x: x[:0].roll(2),
        lambda x: x[:, :0].roll(1, 1),
        lambda x: x[:0].gather(0, index(x).view(0, 4)),
        lambda x: x.scatter_add(0, index(x).view(0, 4), x[:0]),
        lambda x: x[0, 1].squeeze((-1,)),
    ],
)
def test_matches_the_cpu(program, device):
    on_both(program, device)


@pytest.mark.parametrize("bounds", [(0, 1, 1 / 93), (1, -1, -0.1), (0.5, 4), (2.5,)])
def test_arange(bounds, device):
    assert torch.equal(torch.arange(*bounds, device=device).cpu(), torch.arange(*bounds))


@pytest.mark.parametrize("offset", [-1, 2])
def test_a_write_to_an_empty_diagonal(offset, device, fixes):
    x = torch.arange(6.0).view(1, 2, 3)
    moved = x.to(device)
    moved.diagonal(offset).fill_(-1)
    assert torch.equal(moved.cpu(), x)
