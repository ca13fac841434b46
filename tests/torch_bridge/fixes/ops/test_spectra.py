"""`svd` and `eigh` are as exact as the CPU's, at any scale."""

import pytest
import torch
from torch.testing import assert_close

pytestmark = pytest.mark.usefixtures("fixes")
slow = pytest.mark.slow
SCALES = {
    torch.float32: [1.0, 1e-7, 1e-30, 1e30],
    torch.float64: [1.0, 1e-7, 1e-250, 1e250],
}
MARGIN = {torch.float32: 2e-5, torch.float64: 1e-13}


def matrices(rows, columns, dtype):
    """Random, of rank one, with falling columns, with repeated values, and zero."""
    generator = torch.Generator().manual_seed(rows)
    noise = torch.randn(rows, columns, dtype=dtype, generator=generator)
    falling = noise * torch.logspace(0, -12, columns)
    kinds = [noise, noise[:, :1] * noise[:1], falling, torch.eye(rows, columns), noise * 0]
    return torch.stack(kinds)


def assert_orthonormal(columns, margin):
    gram = columns.mH @ columns
    identity = torch.eye(gram.shape[-1], dtype=gram.dtype).expand_as(gram)
    assert_close(gram, identity, rtol=0, atol=margin)


@pytest.mark.parametrize("dtype", SCALES)
@pytest.mark.parametrize(
    ("shape", "full"),
    [
        ((7, 3), True),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                ((4, 9), False),
                ((4, 9), True),
                ((1, 1), True),
                ((5, 1), False),
                ((12, 12), True),
            ]
        ),
    ],
)
def test_svd(shape, full, dtype, device):
    a, count, margin = matrices(*shape, dtype), min(shape), MARGIN[dtype]
    scales = torch.tensor(SCALES[dtype], dtype=dtype).view(-1, 1, 1, 1)
    u, values, vh = (x.cpu() for x in torch.linalg.svd((a * scales).to(device), full))
    want = torch.linalg.svd(a.expand(4, *a.shape), full)
    assert (u.shape, vh.shape) == (want.U.shape, want.Vh.shape)
    values = values / scales[..., 0]
    assert_close(values, want.S, rtol=margin, atol=10 * margin)
    rebuilt = u[..., :count] * values[..., None, :] @ vh[..., :count, :]
    assert_close(rebuilt, a.expand_as(rebuilt), rtol=0, atol=10 * margin)
    assert_orthonormal(u, margin)
    assert_orthonormal(vh.mT, margin)


@pytest.mark.parametrize("dtype", [*SCALES, pytest.param(torch.complex128, marks=slow)])
@pytest.mark.parametrize(
    ("size", "triangle"),
    [(5, "U"), *(pytest.param(*case, marks=slow) for case in [(1, "L"), (2, "L"), (40, "L")])],
)
def test_eigh(size, triangle, dtype, device):
    a, real = matrices(size, size, dtype), dtype.to_real()
    a, margin = (a + a.mH) / size, MARGIN[real]
    scales = torch.tensor(SCALES[real], dtype=real).view(-1, 1, 1, 1)
    unread = torch.ones(size, size, dtype=torch.bool).triu(1)
    given = (a * scales).masked_fill(unread if triangle == "L" else unread.T, torch.nan)
    values, vectors = (x.cpu() for x in torch.linalg.eigh(given.to(device), triangle))
    values = values / scales[..., 0]
    assert_close(values, torch.linalg.eigvalsh(a).expand_as(values), rtol=margin, atol=margin)
    rebuilt = vectors * values[..., None, :] @ vectors.mH
    assert_close(rebuilt, a.expand_as(rebuilt), rtol=0, atol=margin)
    assert_orthonormal(vectors, margin)


@slow
@pytest.mark.parametrize("dtype", SCALES)
def test_gradients(dtype, device):
    def gradient(place):
        a = (matrices(4, 4, dtype)[0] * 1e-7).to(place).requires_grad_()
        values, vectors = torch.linalg.eigh(a + a.T)
        spectra = torch.linalg.svdvals(a).sum() + values[0] + vectors[0, 0].square() * 1e-7
        return torch.autograd.grad(spectra, a)[0].cpu()

    assert_close(gradient(device), gradient("cpu"), rtol=0, atol=10 * MARGIN[dtype])


@slow
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_matrix_that_is_not_finite_spoils_only_its_own_values(bad, device):
    a = matrices(3, 3, torch.float64)[:2]
    a[1, 2, 0] = bad
    for find in (torch.linalg.svdvals, lambda a: torch.linalg.eigh(a).eigenvalues):
        values = find(a.to(device)).cpu()
        assert_close(values[0], find(a[0]))
        assert values[1].isnan().all()


@pytest.mark.parametrize("shape", [(0, 0), (0, 2, 2)])
def test_empty_matrices(shape, device):
    a = torch.zeros(shape, dtype=torch.float64)
    for decompose in (torch.linalg.svd, torch.linalg.eigh):
        assert_close([x.cpu() for x in decompose(a.to(device))], list(decompose(a)))
