"""Inverses, determinants and linear systems, in forms that OpInfo lacks."""

import jax
import numpy as np
import pytest
import torch
import torch_xla
from torch_xla.debug import metrics

from counters import ops_run_on_host
from reference import assert_same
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


def shuffled(*shape):
    """Sound matrices whose large elements lie off the diagonal, so that they need pivoting."""
    generator, size = torch.Generator().manual_seed(0), shape[-1]
    noise = torch.randn(shape, generator=generator) / (4 * size**0.5)
    return noise + torch.eye(size)[torch.randperm(size, generator=generator)]


SYSTEMS = {
    "det": lambda a: a.det(),
    "logdet": lambda a: a.slogdet()[1],
    "a vector for each matrix": lambda a: torch.linalg.solve(a, a[..., 0].cos()),
    "a batch for each matrix": lambda a: torch.linalg.solve(a, a.cos()[:, None, :, :3]),
    "from the right": lambda a: torch.linalg.solve(a.mT, a[0, :3].cos(), left=False),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "size"), [*((name, 5) for name in SYSTEMS), ("a batch for each matrix", 150)]
)
def test_result_and_gradient_stay_on_the_device(name, size, device):
    def run(a):
        result = SYSTEMS[name](a.requires_grad_())
        return result, torch.autograd.grad(result.mean(), a)

    metrics.clear_counters()
    got = run(shuffled(2, size, size).to(device))
    torch_xla.sync()
    assert set(ops_run_on_host()) <= {"aten::_local_scalar_dense"}
    assert_same(got, run(shuffled(2, size, size)))


@pytest.mark.slow
def test_a_singular_matrix_in_a_batch(device):
    a = torch.stack([torch.eye(3).flip(0), torch.tensor([[1.0, 2, 0], [2, 4, 1], [4, 8, 5]])])
    here, b = a.to(device), torch.ones(3)
    assert_same(here.det(), a.det())
    assert_same(torch.linalg.solve_ex(here, b.to(device)).info, torch.linalg.solve_ex(a, b).info)
    for solve in (torch.linalg.solve, lambda *x: torch.linalg.solve_ex(*x, check_errors=True)):
        assert_same(solve(here[0], b.to(device)), solve(a[0], b))
        with pytest.raises(torch.linalg.LinAlgError, match=r"Batch element 1.*singular"):
            solve(here, b.to(device))


@pytest.mark.slow
def test_cholesky_ex_checks_the_matrix_that_it_is_given(device):
    a = torch.eye(3) + 1
    checked = torch.linalg.cholesky_ex(a.to(device), check_errors=True)
    assert_same(checked, torch.linalg.cholesky_ex(a))
    with pytest.raises(torch.linalg.LinAlgError, match="not positive-definite"):
        torch.linalg.cholesky_ex(-a.to(device), check_errors=True)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(0, 0), (0, 3, 3), (2, 0, 0), (1, 1)])
def test_empty_and_single_systems(shape, device):
    def run(a):
        return a.det(), torch.linalg.solve(a, a * 3), torch.linalg.solve(a, a[..., :0])

    assert_same(run(torch.full(shape, 2.0).to(device)), run(torch.full(shape, 2.0)))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["compiled", "autocast"])
def test_systems_in_other_modes(mode, device):
    def program(a):
        return torch.linalg.solve_ex(a.mT, a[0].cos())[0].sum() + a.mT.det().sum()

    def run(program, a):
        with torch.autocast(a.device.type, torch.bfloat16, enabled=mode == "autocast"):
            result = program(a.requires_grad_())
        return result, torch.autograd.grad(result, a)

    ours = torch.compile(program, backend="openxla") if mode == "compiled" else program
    assert_same(run(ours, shuffled(2, 4, 4).to(device)), run(program, shuffled(2, 4, 4)))
