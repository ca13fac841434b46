"""An index that changes between steps becomes an operand, and no other does."""

import numpy as np
import pytest
import torch
import torch_xla

import torch_bridge
from counters import compiles_by_turn
from torch_bridge._fixes.modes import changing_index
from torch_bridge._runtime import xla

pytestmark = pytest.mark.usefixtures("fixes")
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _as_after_a_compile(fixes):
    changing_index._watch.wake()


def table(device, dtype=torch.float32):
    return (torch.arange(14 * 9).reshape(14, 9) % 101).to(dtype).to(device)


def has_operand(x):
    return "_row" in xla.graph_text([x])


def assigning(place):
    def use(x, i):
        x[place(i)] = -x[place(i + 1)]
        return x

    return use


def gradient_of(place):
    def use(x, i):
        leaf = x.detach().requires_grad_()
        return torch.autograd.grad(leaf[place(i)].square().sum(), leaf)[0]

    return use


def writing_through_views(x, i):
    x.t()[i].narrow(0, i, 2).add_(1)
    return x


def in_inference_mode(x, i):
    with torch.inference_mode():
        return x[i] + x[:, i : i + 2].sum()


USES = {
    "row": lambda x, i: x[i + 1] - x[i],
    "batch": lambda x, i: x[2 * i : 2 * i + 2],
    "write_row": assigning(lambda i: i),
    "write_with_step": assigning(lambda i: slice(i, i + 5, 2)),
    "row_gradient": gradient_of(lambda i: i),
    "through_views": writing_through_views,
}
MORE_USES = {
    "from_the_end": lambda x, i: x[..., -1 - i],
    "narrow": lambda x, i: x.narrow(-1, i, 3),
    "numpy_index": lambda x, i: x[np.int64(i)],
    "host_tensor_index": lambda x, i: x[torch.tensor(i)],
    "sometimes_equal": lambda x, i: x[i] + x[(2 * i + 1) % 5] + x[3],
    "one_with_step": lambda x, i: x[i : i + 2 : 3],
    "strides_of_a_slice": lambda x, i: torch.as_strided_copy(x[i : i + 2], (2, 9), (9, 1), 0),
    "write_columns": assigning(lambda i: (..., slice(i, i + 2))),
    "fill": lambda x, i: x[i].fill_(7),
    "slice_gradient": gradient_of(lambda i: (slice(i, i + 3), i)),
    "inference_mode": in_inference_mode,
}


def run(use, where, dtype=torch.float32):
    x, results = table(where, dtype), []

    def step(index):
        result = use(x, index)
        torch_xla.sync()
        results.append(result.cpu().clone())

    return compiles_by_turn(step, 7), results, x.cpu()


@pytest.mark.parametrize(
    "use",
    [*USES.values(), *(pytest.param(use, marks=slow) for use in MORE_USES.values())],
    ids=[*USES, *MORE_USES],
)
def test_the_steps_stop_compiling(device, use):
    (counts, *got), (_, *want) = run(use, device), run(use, "cpu")
    assert counts[3:] == [0] * 4
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@slow
@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float64, torch.uint8, torch.int64, torch.bool, torch.complex64]
)
def test_other_dtypes(device, dtype):
    def use(x, i):
        x[i] = x[i + 2]
        x[:, i : i + 2] = x[:, i + 1 : i + 3].clone()
        return x

    (counts, *got), (_, *want) = run(use, device, dtype), run(use, "cpu", dtype)
    assert counts[3:] == [0] * 4
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_constant_and_unrolled_indices_stay_in_the_graph(device):
    x = table(device)
    for i in range(3):
        constant, unrolled, moving = x[2], sum(x[t] + x[t : t + 2] for t in range(4)), x[i]
        assert [*map(has_operand, (constant, unrolled, moving))] == [False, False, i > 0]
        torch_xla.sync()


def test_two_lines_that_take_turns_are_both_constant(device):
    x = table(device)
    for i in range(4):
        if i % 2:
            assert not has_operand(x[0])
        else:
            assert not has_operand(x[1])
        torch_xla.sync()


def test_bad_indices_and_bounds_past_the_end(device):
    x = table(device)

    def parts(x, i):
        return x[i : i + 3], x[i]

    for i in (0, 1, 12, 13, -14):
        torch.testing.assert_close(parts(x, i), parts(x.cpu(), i), check_device=False)
        torch_xla.sync()
    for i in (14, -15):
        with pytest.raises((IndexError, RuntimeError)):
            parts(x, i)


def test_steps_that_compile_nothing_stay_out_of_python(device):
    x = table(device)
    for _ in range(6):
        torch_xla.sync()
    assert changing_index._watch._rules is None

    def step(index):
        kept = x[index, :5].exp()  # noqa: F841
        torch_xla.sync()

    counts = compiles_by_turn(step, 9)
    assert counts[0]
    assert counts[3:] == [0] * 6


def test_disable_brings_the_constants_back(device):
    x, found = table(device), []
    for i in range(3):
        with torch_bridge.enabled(skip=["changing_index"] if i == 2 else []):
            found.append(has_operand(x[i]))
        torch_xla.sync()
    assert found == [False, True, False]


@slow
def test_a_compiled_function_gets_each_index(device):
    x, pick = table(device), torch.compile(lambda x, i: x[i] * 2, backend="openxla", dynamic=False)
    for i in (0, 1, 2, 1, 0):
        assert torch.equal(pick(x, i).cpu(), table("cpu")[i] * 2)
        torch_xla.sync()
