"""The indices of a triangle."""

import itertools

import jax
import numpy as np
import pytest
import torch
from torch_xla.debug import metrics

from counters import ops_run_on_host
from xla_ops.internal import triangles

pytestmark = pytest.mark.usefixtures("fixes")


def test_the_count_of_every_small_triangle():
    for case in itertools.product(range(6), range(6), range(-7, 8)):
        assert triangles.count_of(*case) == torch.tril_indices(*case).shape[1], case


@pytest.mark.slow
@pytest.mark.parametrize("indices", [torch.tril_indices, torch.triu_indices])
def test_indices_are_the_cpus(indices, device):
    metrics.clear_counters()
    for shape, offset in itertools.product([(3, 5), (5, 3), (0, 2)], [-6, -3, -1, 0, 2, 6]):
        got = indices(*shape, offset, device=device)
        assert got.device == device
        torch.testing.assert_close(got.cpu(), indices(*shape, offset))
    assert ops_run_on_host() == []
    with pytest.raises(RuntimeError, match="non-negative"):
        indices(-1, 2, device=device)


@pytest.mark.slow
@pytest.mark.parametrize("case", [(4500, 4500, 0), (3, 2**22, 2**22 - 2), (2**22, 2, -5)])
def test_a_triangle_beyond_the_precision_of_float32(case):
    indices = jax.jit(triangles.indices, static_argnums=(4, 5))
    got = indices(np.int32(0), *case, triangles.count_of(*case), False)
    assert np.array_equal(got, torch.tril_indices(*case, dtype=torch.int32))
