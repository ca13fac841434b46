"""`inv_ex` factors a matrix only if its inverse looks singular."""

import jax
import numpy as np
import pytest
import torch

from xla_ops import _linalg

pytestmark = pytest.mark.usefixtures("fixes")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("size", [2, 5, 40])
def test_a_repeated_column_is_reported_at_any_scale(size, dtype, device):
    generator = torch.Generator().manual_seed(size)
    for scale in (2.0**-70, 1.0, 2.0**70):
        for _ in range(5):
            matrices = torch.randn(2, size, size, dtype=dtype, generator=generator) * scale
            matrices[1, 0, :2] = 8 * scale  # the first pivot, which divides exactly
            matrices[1, :, 1] = matrices[1, :, 0]
            info = torch.linalg.inv_ex(matrices.to(device)).info.cpu()
            assert info.tolist() == torch.linalg.inv_ex(matrices).info.tolist() == [0, size]


def test_a_sound_inverse_spares_the_factors(monkeypatch):
    monkeypatch.setattr(_linalg, "_by_factoring", lambda a: np.int32(-1))
    matrix = np.random.default_rng(0).normal(size=(256, 256)).astype(np.float32)
    find = jax.jit(lambda *arrays: _linalg.first_zero_pivot(*arrays))
    assert find(matrix, np.linalg.inv(matrix)) == 0
    assert find(matrix, np.full_like(matrix, np.nan)) == -1
