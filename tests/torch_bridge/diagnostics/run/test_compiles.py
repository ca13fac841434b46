"""Planted causes of recompiles. Each test has sizes of its own, so nothing is compiled already."""

import runpy

import pytest
import torch
import torch.nn.functional as F
import torch_xla
from torch_xla import sync
from torch_xla.debug import metrics

from torch_bridge._runtime import nodes


def upload(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype).to(torch_xla.device())


@pytest.fixture(autouse=True)
def _nothing_pending():
    sync()


@pytest.fixture
def recompiles(report_of):
    return lambda program: report_of(program)["Recompiles"]


def train(sizes, width):
    model = torch.nn.Linear(width, 3).to(torch_xla.device())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for size in sizes:
        batch = torch.ones(size, width).to(torch_xla.device())
        labels = torch.ones(size, 3).to(torch_xla.device())
        optimizer.zero_grad()
        F.mse_loss(model(batch), labels).backward()
        optimizer.step()
        sync()


@pytest.mark.parametrize(("fixes", "width"), [(["read_back"], 101), (None, 102)])
def test_making_an_optimizers_state_is_no_recompile(report_of, fixes, width):
    report = report_of(lambda: train([4] * 4, width), fixes)
    assert (report["Graphs compiled"], report["Recompiles"]) == (["2"], ["none"])


def test_a_batch_shape_is_one_cause(recompiles):
    assert recompiles(lambda: train([4, 4, 5, 6, 5], 103)) == [
        "2",
        "2x a shape changed at <batch = torch.ones(size, width).to(torch_xla.device())>, "
        "last in step 4 of 5",
        "an input is f32[4,103] -> f32[5,103] -> f32[6,103]",
    ]


def test_a_dtype_in_steps_that_are_written_out(recompiles):
    def step(dtype):
        x = upload(107, dtype=dtype).sin()
        sync()
        return x

    def program():
        step(torch.float32)
        step(torch.bfloat16)

    _, heading, detail = recompiles(program)
    assert heading.startswith("1x a dtype changed")
    assert detail == "an input is f32[107] -> bf16[107]"


@pytest.mark.parametrize(
    ("op", "kind", "detail"),
    [
        (lambda x, i: x.roll(i), "number", "`roll` has shifts (2) -> (3) -> (4)"),
        (lambda x, i: F.pad(x, (0, 1), value=i / 8), "number", "value 0.25 -> 0.375 -> 0.5"),
        (lambda x, i: x[i].exp(), "number", "has base_indices (2) -> (3) -> (4)"),
        (lambda x, i: x + (i - 2), "number", "`add` takes 0 -> 1 -> an operand"),
        (lambda x, i: x[:2] * torch.arange(i, i + 2, device=x.device), "number", "{4, 5}"),
        (lambda x, i: x[:i].exp(), "shape", "`select` gives f32[2] -> f32[3] -> f32[4]"),
        (lambda x, i: (x.sin, x.cos, x.tan)[i - 2](), "path", "runs `sin` -> `cos` -> `tan`"),
    ],
)
def test_a_python_number(recompiles, op, kind, detail):
    def program():
        x = upload(109)
        for i in (2, 3, 4, 2):
            kept = op(x, i)  # noqa: F841
            sync()

    count, heading, found = recompiles(program)
    assert count == "2"
    assert heading.startswith(f"2x {'the' if kind == 'path' else 'a'} {kind} changed at <(lambda")
    assert found.endswith(detail)


def test_two_causes_at_once(recompiles):
    def program():
        state = upload(113)
        for i in (2, 3, 4):
            state = state.roll(i)
            kept = upload(i, 113).mean(0)  # noqa: F841
            sync()

    count, shape, _, number, _ = recompiles(program)
    assert count == "2"
    assert shape.startswith("2x a shape changed")
    assert number.startswith("2x a number changed at <state = state.roll(i)>")


def test_a_branch_is_named_and_not_what_it_calls(recompiles):
    def layer(x):
        return x.tanh()

    def program():
        x = upload(127)
        for step in range(5):
            x = layer(x)
            if step == 3:
                x = layer(x.detach())
            sync()

    assert recompiles(program) == [
        "1",
        "1x the path changed at <x = layer(x.detach())>, last in step 4 of 5",
        "only some steps run this line",
    ]


def test_steps_that_take_turns(recompiles):
    def program():
        x = upload(131)
        for step in range(4):
            if step % 2:  # noqa: SIM108
                x = x.sin()
            else:
                x = x.cos()
            sync()

    assert recompiles(program)[1:] == [
        "1x the path changed at <x = x.sin()>, last in step 2 of 4",
        "some steps run this line, and others <x = x.cos()>",
    ]


def test_a_read_back_in_some_steps(recompiles):
    def program():
        x = upload(137)
        for step in range(4):
            total = x.sum()
            x = x.cos()
            if step == 2:
                total.cpu()
            sync()

    assert recompiles(program)[1:] == [
        "1x the path changed at <total.cpu()>, last in step 3 of 4",
        "only some steps read back here, which cuts their graph",
    ]


def test_a_graph_that_grows(recompiles):
    def program():
        x = upload(139)
        for _ in range(3):
            x = x.sin().cos()
            x.sum().item()

    _, heading, detail = recompiles(program)
    assert heading == "2x the graph grew at <x.sum().item()>, last in step 3 of 3"
    assert detail.endswith("repeats the earlier work: 3 -> 5 -> 7 ops")


def test_several_results_of_one_line_are_first_compiles(report_of):
    def program():
        for _ in range(2):
            x = upload(149).sin().cos()
            [result.item() for result in (x.sum(), x.max(), x.min())]
            del x
            sync()

    report = report_of(program)
    assert (report["Graphs compiled"], report["Recompiles"]) == (["3"], ["none"])


def test_a_cause_inside_a_library(recompiles, tmp_path):
    library = tmp_path / "site-packages/shifting.py"
    library.parent.mkdir()
    library.write_text("def shift(x, step):\n    return x.roll(step)\n")
    shift = runpy.run_path(str(library))["shift"]

    def program():
        x = upload(151)
        for step in (2, 3):
            x = shift(x, step)
            sync()

    heading = "1x a number changed at <x = shift(x, step)> > shifting.py:2, last in step 2 of 2"
    assert recompiles(program)[1] == heading


def test_causes_in_a_backward_pass(recompiles):
    def of_autograd():
        weight = upload(157).requires_grad_()
        for step in (2, 3):
            weight.grad = None
            (weight.roll(step) * upload(157)).sum().backward()
            sync()

    def of_a_hook():
        weight = upload(163).requires_grad_()
        weight.register_hook(lambda gradient: gradient.roll(step))
        for step in (2, 3):  # noqa: B007
            weight.grad = None
            weight.sin().sum().backward()
            sync()

    _, heading, detail = recompiles(of_autograd)
    assert "in the backward pass of <(weight.roll(step) * upload(157)).sum().backward()>" in heading
    assert detail == "`roll` has shifts (-2) -> (-3)"
    assert "a number changed at <weight.register_hook(" in recompiles(of_a_hook)[1]


def test_a_program_that_clears_the_counters(report_of):
    def program():
        for size in (167, 168):
            kept = upload(size).sin()  # noqa: F841
            sync()
            metrics.clear_all()

    report = report_of(program)
    assert (report["Graphs compiled"], report["Recompiles"][0]) == (["2"], "1")


def test_a_build_whose_graphs_cannot_be_read(report_of, monkeypatch):
    monkeypatch.setattr(nodes, "is_known_build", lambda: False)
    report = report_of(lambda: [upload(size).sin().cpu() for size in (173, 174)])
    assert report["Graphs compiled"] == ["2"]
    assert report["Recompiles"] == ["not known on this build"]
