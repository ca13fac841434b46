"""The device's draws follow from the seed and the draws before them, and from nothing else."""

import collections

import pytest
import torch
import torch_xla

pytestmark = pytest.mark.usefixtures("fixes")


def test_where_a_run_syncs_changes_no_draw(device):
    def draws(syncs):
        torch.manual_seed(0)
        results = []
        for count in syncs:
            results.append(torch.rand(4, device=device))
            for _ in range(count):
                torch_xla.sync()
        return [tuple(x.tolist()) for x in results]

    assert draws([1, 1, 1]) == draws([0, 2, 1])
    assert len(set(draws([1, 1, 1]))) == 3


def test_compiled_draws_follow_the_seed_and_repeat_no_other(device):
    compiled = torch.compile(lambda x: x + torch.rand_like(x), backend="openxla")
    x = torch.zeros(8).to(device)

    def draws():
        torch.manual_seed(1)
        functions = [torch.rand_like, compiled, torch.rand_like, compiled, compiled]
        return [tuple(draw(x).tolist()) for draw in functions]

    first = draws()
    assert draws() == first
    assert len(set(first)) == 5


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_a_permutation_is_the_same_at_each_read(device, dtype):
    torch.manual_seed(2)
    order, other = (torch.randperm(16, dtype=dtype, device=device) for _ in range(2))
    assert order.dtype == dtype
    assert sorted(order[:8].tolist() + order[8:].tolist()) == list(range(16))
    assert order.tolist() != other.tolist()
    torch.manual_seed(2)
    assert torch.randperm(16, dtype=dtype, device=device).tolist() == order.tolist()


def test_every_permutation_is_as_likely(device):
    torch.manual_seed(3)
    counts = collections.Counter()
    for _ in range(600):
        counts[tuple(torch.randperm(3, device=device).tolist())] += 1
        torch_xla.sync()
    assert len(counts) == 6
    assert all(abs(count - 100) < 40 for count in counts.values())  # 4.4 standard errors


def test_short_and_impossible_permutations(device):
    assert [torch.randperm(n, device=device).tolist() for n in (0, 1)] == [[], [0]]
    with pytest.raises(RuntimeError):
        torch.randperm(-1, device=device)
