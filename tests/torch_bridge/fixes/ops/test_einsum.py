"""Autocast rounds an `einsum` only where the CPU's does."""

import pytest
import torch

pytestmark = pytest.mark.usefixtures("fixes")


@pytest.mark.parametrize("first", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("i,j->ij", [(3,), (2,)]),
        ("...i, j -> ...ij", [(2, 3), (2,)]),
        ("ij->j", [(2, 3)]),
        ("ii", [(3, 3)]),
        ("ij,k->ik", [(2, 3), (2,)]),
        ("ij,jk", [(2, 1), (1, 3)]),
        ("ij,jk", [(2, 3), (3, 2)]),
        ("...,...", [(2, 3), (3,)]),
        ("...,...->", [(2, 3), (3,)]),
        ("i,j,k->ijk", [(2,), (2,), (2,)]),
        ("ij,jk,k->ik", [(2, 3), (3, 2), (2,)]),
    ],
)
def test_autocast(equation, shapes, first, device):
    def run(place):
        operands = [torch.arange(1.0, torch.Size(s).numel() + 1).view(s) / 7 for s in shapes]
        operands[0] = operands[0].to(first)
        with torch.autocast(place.type, torch.bfloat16):
            return torch.einsum(equation, *[x.to(place) for x in operands]).cpu()

    got, want = run(device), run(torch.device("cpu"))
    # The device may skip a rounding of the matrix product that a later operand multiplies.
    margin = {"rtol": 2**-7, "atol": 0} if equation == "ij,jk,k->ik" else {}
    torch.testing.assert_close(got, want, **margin)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_rotary_table_keeps_its_positions(mode, device):
    positions, rates = torch.arange(2040.0, 2048.0), torch.tensor([1.0, 0.1]).to(device)
    with mode(), torch.autocast("xla", torch.bfloat16):
        table = torch.einsum("i,j->ij", positions.to(device), rates)
    assert table.cpu()[:, 0].tolist() == positions.tolist()
