"""`sync()` donates the buffers of what was written, and none that a tensor still needs."""

import contextlib
import copy
import itertools
import random

import pytest
import torch
import torch_xla
from torch import nn
from torch_xla.core import xla_model
from torch_xla.debug import metrics

import torch_bridge
from architectures import model_and_inputs
from counters import count
from torch_bridge._fixes.tensors import donation
from torch_bridge._graph import wiring

pytestmark = pytest.mark.usefixtures("fixes")


def ramp(device):
    x = torch.arange(4.0).reshape(2, 2).to(device)
    torch_xla.sync()
    return x


def read_clone(x):
    clone = x.clone()
    clone.cpu()
    return clone


def used_copy(x):
    target = torch.zeros_like(x).copy_(x)
    torch_xla.sync()
    (target + 1).cpu()
    return target


COPIES = {
    "clone": torch.clone,
    "read_clone": read_clone,
    "deepcopy": copy.deepcopy,
    "copy_": lambda x: torch.zeros_like(x).copy_(x),
    "used_copy": used_copy,
    "to": lambda x: x.to(x.device, copy=True),
}
WRITES = {
    "add_": lambda x: x.add_(1),
    "data": lambda x: x.data.add_(1),
    "copy_": lambda x: x.copy_(x + 1),
    "row": lambda x: x[0].add_(1),
}
VIEWS = {
    "row": lambda x: x[0],
    "t": torch.t,
    "split": lambda x: x.split(1)[1],
    "of_alias": lambda x: x[...].view(-1),
    "in_place": lambda x: x.unsqueeze_(0),
}


def copy_then_write(device, duplicate, write, to_copy):
    pair = [x := ramp(device), duplicate(x)]
    for _ in range(2):
        write(pair[to_copy])
        torch_xla.sync()
    return [x.tolist() for x in pair]


def view_of_alias(device, view):
    x = ramp(device)
    alias = x.detach()
    x.mul_(2)
    torch_xla.sync()
    torch_xla.sync()
    result = view(alias)
    torch_xla.sync(wait=True)
    return result.tolist()


@pytest.mark.parametrize("name", COPIES)
def test_a_copy_and_its_source_outlive_a_write_to_either(name, device):
    for case in itertools.product([COPIES[name]], WRITES.values(), (False, True)):
        assert copy_then_write(device, *case) == copy_then_write("cpu", *case)


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_of_an_alias_of_what_was_written(name, device):
    assert view_of_alias(device, VIEWS[name]) == view_of_alias("cpu", VIEWS[name])


def test_a_clone_that_only_a_backward_pass_holds(device):
    x, weight = ramp(device), ramp(device).requires_grad_()
    loss = (weight * read_clone(x)).sum()
    x.add_(1)
    torch_xla.sync()
    loss.backward()
    assert weight.grad.tolist() == [[0, 1], [2, 3]]


def random_program(device, seed):
    choose = random.Random(seed).choice
    pool, seen = [ramp(device)], []
    for _ in range(16):
        x, y = choose(pool), choose(pool)
        choose(
            [
                lambda x, _: pool.append(choose([*COPIES.values(), torch.detach])(x)),
                lambda x, _: choose(list(WRITES.values()))(x),
                lambda x, y: x.data.copy_(y.data),
                lambda x, _: seen.append(x[1]),
                lambda x, _: seen.append(x.cpu().clone()),
                lambda *_: torch_xla.sync(),
            ]
        )(x, y)
    torch_xla.sync(wait=True)
    return [x.tolist() for x in pool + seen]


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 60))]
)
def test_random_programs(seed, device):
    assert random_program(device, seed) == random_program("cpu", seed)


def test_a_build_whose_buffers_we_cannot_read(device, monkeypatch):
    monkeypatch.setattr(wiring.nodes, "is_known_build", lambda: False)
    with contextlib.ExitStack() as undo:
        undo.callback(wiring.upload_kind.cache_clear)
        wiring.upload_kind.cache_clear()
        with pytest.warns(RuntimeWarning, match="not one of the published builds"):
            assert view_of_alias(device, torch.t) == view_of_alias("cpu", torch.t)
        for case in itertools.product([read_clone, used_copy], [WRITES["data"]], (False, True)):
            assert copy_then_write(device, *case) == copy_then_write("cpu", *case)
        x = ramp(device)
        assert donated_by(lambda: x.mul_(x.sin()).cos_().neg_()) == [1]


def test_views_leave_python_when_the_alias_has_caught_up(device):
    x = ramp(device)
    alias = x.detach()
    x.mul_(2)
    torch_xla.sync()
    assert donation._lost_buffers._rules is not None
    alias.cpu()
    torch_xla.sync()
    assert donation._lost_buffers._rules is None


def donated_by(step, steps=1):
    """How many buffers each newly compiled program may reuse."""
    metrics.clear_all()
    for _ in range(steps):
        step()
        torch_xla.sync()
    xla_model.wait_device_ops()
    return [int(n) for _, n in metrics.metric_data("InputOutputAliasCount")[2]]


def test_weights_are_donated_under_an_earlier_state_dict_and_through_data(device):
    layer = nn.Linear(3, 7).to(device)
    saved, x = layer.state_dict(), torch.ones(3).to(device)
    torch_xla.sync()

    def step():
        layer(x).square().sum().backward()
        for weight in layer.parameters():
            weight.data.sub_(weight.grad, alpha=0.25)
        layer.zero_grad()

    assert donated_by(step, steps=3) == [2]
    assert count("ExecuteTime") == 3
    assert torch.equal(saved["weight"].cpu(), layer.weight.cpu())


@pytest.mark.slow
@pytest.mark.parametrize("backend", [None, "openxla"])
def test_a_llamas_step_is_the_program_that_it_is_without_the_fix(backend, device):
    """The donated buffers are part of a program's hash."""
    model, inputs = model_and_inputs("llama")
    model.to(device)
    inputs = {name: x.to(device) for name, x in inputs.items()}
    optimizer = torch.optim.AdamW(model.parameters())
    forward = torch.compile(model, backend=backend) if backend else model

    def step():
        forward(**inputs).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    with torch_bridge.enabled(skip="donation"):
        donated = donated_by(step, steps=3)
    assert donated[-1] >= 3 * len(list(model.parameters()))
    metrics.clear_all()
    for _ in range(3):
        step()
        torch_xla.sync()
    assert count("CompileTime") == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "variables"),
    [
        ("torch_xla.runtime.use_spmd()", {"CPU_NUM_DEVICES": "2"}),
        ("torch_xla.experimental.eager_mode(True)", {}),
        ("", {"XLA_DISABLE_FUNCTIONALIZATION": "1"}),
        ("", {"XLA_USE_BF16": "1", "CPU_NUM_DEVICES": "2"}),
    ],
)
def test_in_other_modes_with_a_thread_for_each_device(setup, variables, run_python):
    program = f"""
        import concurrent.futures, warnings
        import torch, torch_xla, torch_bridge

        warnings.filterwarnings("error", "torch_bridge")
        {setup}
        torch_bridge.enable()

        def train(device):
            torch_xla._XLAC._xla_set_default_device(str(device))
            weight, kept = torch.ones(2, 2).to(device), []
            for step in range(4):
                kept += [weight.clone(), torch.zeros_like(weight).copy_(weight)]
                kept[-2].cpu()
                weight.add_(1)
                torch_xla.sync()
            assert [x[0, 0].item() for x in kept] == [1, 1, 2, 2, 3, 3, 4, 4]

        devices = [torch_xla.device()] if torch_xla.runtime.is_spmd() else torch_xla.devices()
        with concurrent.futures.ThreadPoolExecutor() as pool:
            list(pool.map(train, devices))
    """
    run_python(program, **variables)
