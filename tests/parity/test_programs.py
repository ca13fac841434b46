"""The first of the random programs, and that the check can fail."""

import pytest

import torch_bridge

from .checks import cells_of
from .checks.programs import outcome
from .expectations import recorded
from .judge import judge
from .placement import unmoved
from .results import Result

SEED = 0
pytestmark = pytest.mark.filterwarnings("ignore")


def results(cells):
    for cell in cells:
        yield Result(cell.check, cell.op, cell.column, "ours", SEED, judge(cell.trials(SEED)))


@pytest.mark.parametrize("part", [slice(40), pytest.param(slice(40, 300), marks=pytest.mark.slow)])
def test_programs_match_the_cpu(part, fixes):
    found = list(results(cells_of("programs")[part]))
    assert all(result.verdict.tried for result in found)
    assert [(r.op, surprise) for r in found for surprise in recorded().surprises(r)] == []


def test_a_program_shows_a_missing_fix():
    with torch_bridge.enabled(skip=["own_gradient", "contiguous", "copy_from_host"]):
        assert any(r.verdict.status == "wrong" for r in results(cells_of("programs")[:200]))


def test_a_difference_in_the_last_place_counts():
    first, second = (
        outcome([f"x0 = torch.tensor({number}, dtype=torch.bfloat16)"], unmoved)
        for number in (63.5, 64)
    )
    assert first != second
