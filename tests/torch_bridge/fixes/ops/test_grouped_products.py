"""`torch._grouped_mm` beside the CPU's, in each of its four forms."""

import pytest
import torch
import torch_xla
from hypothesis import example, given
from hypothesis import strategies as st
from torch_xla.debug import metrics

import torch_bridge
from counters import count, ops_run_on_host

ROWS, GROUPS = 24, 5
# The CPU wants every stride to be a multiple of 16 bytes.
FORMS = {
    "rows": ((ROWS, 8), (GROUPS, 8, 16)),
    "columns": ((GROUPS, 16, 8), (8, ROWS)),
    "sums": ((8, ROWS), (ROWS, 16)),
    "batches": ((GROUPS, 16, 8), (GROUPS, 8, 8)),
}


@pytest.fixture(autouse=True, scope="module")
def _fixes():
    with torch_bridge.enabled():
        yield


def operands(form, dtype=torch.float32):
    """Whole numbers, so that a float32 sum is exact in any order."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(-30, 30, shape, generator=generator).to(dtype) for shape in FORMS[form]]


def offsets(*ends):
    return torch.tensor(ends, dtype=torch.int32)


def value_and_gradients(a, b, offs):
    a, b = (x.detach().requires_grad_() for x in (a, b))
    result = torch._grouped_mm(a, b, None if a.ndim == b.ndim == 3 else offs)
    weights = (torch.arange(result.numel()) % 7).view(result.shape).to(result)
    gradients = torch.autograd.grad(result, (a, b), weights)
    return [x.detach().cpu() for x in (result, *gradients)]


def assert_as_on_the_cpu(values, device):
    expected = value_and_gradients(*values)
    metrics.clear_counters()
    got = value_and_gradients(*(x.to(device) for x in values))
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
    assert ops_run_on_host() == []


@pytest.mark.parametrize("form", FORMS)
@given(ends=st.lists(st.integers(0, ROWS), min_size=GROUPS - 1, max_size=GROUPS - 1))
@example(ends=[6, 12, 18, 23])  # as many tiles as there can be
def test_any_split_into_groups(form, device, ends):
    assert_as_on_the_cpu([*operands(form), offsets(*sorted(ends), ROWS)], device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_group_of_many_tiles_rounds_once(dtype, device):
    assert_as_on_the_cpu([*operands("rows", dtype), offsets(1, 1, 22, 22, ROWS)], device)


def test_groups_of_more_than_the_longest_tile(device):
    rows, matrices = operands("rows")
    assert_as_on_the_cpu([rows.repeat(50, 1), matrices[:2], offsets(1100, 1200)], device)


def test_a_nan_stays_in_its_group(device):
    rows, matrices = operands("rows")
    rows[3, 0] = matrices[1, 0, 0] = matrices[4, 0, 0] = torch.nan
    assert_as_on_the_cpu([rows, matrices, offsets(3, 3, 4, 22, ROWS)], device)


@pytest.mark.parametrize(("length", "ends"), [(0, [0] * 5), (2, [0, 1, 1, 1, 2]), (9, [2] * 5)])
def test_few_rows_and_rows_in_no_group(length, ends, device):
    rows, matrices = operands("rows")
    values = rows[:length], matrices, offsets(*ends)
    expected = torch._grouped_mm(*values)
    expected[ends[-1] :] = 0
    assert torch.equal(torch._grouped_mm(*(x.to(device) for x in values)).cpu(), expected)


def test_offsets_left_on_the_host(device):
    (rows, matrices), offs = operands("rows"), offsets(3, 3, 4, 22, ROWS)
    got = value_and_gradients(rows.to(device), matrices.to(device), offs)
    torch.testing.assert_close(got, value_and_gradients(rows, matrices, offs), rtol=0, atol=0)


def test_new_offsets_compile_nothing(device):
    def step(*ends):
        torch._grouped_mm(*(x.to(device) for x in (*operands("rows"), offsets(*ends)))).cpu()
        torch_xla.sync()

    step(1, 2, 3, 4, ROWS)
    compiled = count("CompileTime")
    step(0, 9, 9, 20, ROWS)
    assert count("CompileTime") == compiled > 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a, b, offs: (a[0], b, offs), "2 or 3 dimensions"),
        (lambda a, b, offs: (a[:, :4], b, offs), "cannot multiply"),
        (lambda a, b, offs: (a.half(), b, offs), "one float dtype"),
        (lambda a, b, offs: (a, b), "takes `offs`"),
        (lambda a, b, offs: (a, b, offs.long()), "5 int32 offsets"),
        (lambda a, b, offs: (a, b, offs[1:]), "5 int32 offsets"),
        (lambda a, b, offs: (a, b, offs, b[:, 0]), "neither a bias"),
    ],
)
def test_what_the_cpu_refuses(change, message, device):
    values = *operands("rows"), offsets(1, 2, 3, 4, ROWS)
    with pytest.raises(RuntimeError):
        torch._grouped_mm(*change(*values))
    with pytest.raises(RuntimeError, match=message):
        torch._grouped_mm(*change(*(x.to(device) for x in values)))
