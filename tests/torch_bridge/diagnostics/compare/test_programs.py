"""`compare` takes any program, raises no false alarm and leaves no trace."""

import copy
import dataclasses
import math
import random
import threading

import numpy as np
import pytest
import torch
import torch_xla
from torch import nn

from torch_bridge import Comparison, compare
from torch_bridge._diagnostics.compare import progress

X = torch.linspace(-1, 1, 8).reshape(2, 4)


def convolutional():
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 3)), torch.randn(4, 2, 6, 6)


def transformer():
    return nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True), torch.randn(2, 4, 8)


def perceptron():
    layers = nn.Linear(64, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 64), nn.LogSoftmax(1)
    return nn.Sequential(*layers), torch.randn(64, 64)


@pytest.mark.usefixtures("fixes")
@pytest.mark.parametrize(
    ("build", "dtype"),
    [
        (convolutional, torch.float32),
        (transformer, torch.float32),
        (perceptron, torch.bfloat16),
        (perceptron, torch.float16),
    ],
)
def test_clean_models_raise_no_alarm(build, dtype):
    model, x = build()
    report = Comparison(backward=True).compare(model.to(dtype), x.to(dtype))
    assert report.ok, report
    assert report.first is None
    assert report.checked > 10


def test_a_float16_sum_is_rounding_but_is_noted(plant, device):
    a, b = torch.randn(4, 1024).half(), torch.randn(1024, 4).half()
    narrow = torch.zeros(4, 4).half()
    for column, row in zip(a.T, b, strict=True):
        narrow += column.outer(row)
    plant(torch.ops.aten.mm.default, lambda y: torch.zeros_like(y) + narrow.to(device))
    report = compare(torch.mm, a, b)
    assert report.ok
    assert "a sum kept in float16" in report.notes[0]


@pytest.mark.parametrize(
    "x",
    [X.T, X[:, ::2], X[0].expand(3, 4), X[:0], X[0, 0], X.double(), X.long(), X.cfloat().conj()],
    ids=["transposed", "strided", "expanded", "empty", "0-d", "float64", "int64", "complex"],
)
def test_unusual_tensors(x):
    report = compare(lambda x, y, scale: x * y * scale, x, torch.tensor(2).half(), np.float32(3))
    assert report.ok, report
    assert report.checked >= 2


def test_nested_inputs_reach_the_device():
    @dataclasses.dataclass
    class Batch:
        tensors: dict
        name: str

    seen = []

    def program(batch, *, backward):
        x, (y,) = batch.tensors["pair"]
        seen.append({x.device.type, y.device.type, backward[0].device.type})
        return Batch({"sum": x + y + backward[0]}, batch.name)

    assert compare(program, Batch({"pair": [X, (X + 1,)]}, "a"), backward=[X * 2]).ok
    assert seen == [{"xla"}, {"cpu"}, {"xla"}]


def test_model_and_inputs_may_be_on_the_device(device):
    model = nn.Linear(4, 2).to(device)
    report = compare(lambda x: model(x.to(device)) + torch.ones(2, device=device), X.to(device))
    assert report.ok, report
    assert model.weight.is_xla


@pytest.mark.usefixtures("fixes")
def test_model_optimizer_and_inputs_stay_as_they_were():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    model.lock = threading.Lock()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    x, before = X.clone(), copy.deepcopy(model.state_dict())

    def step(x):
        loss = model(x.mul_(2))[0].square().sum()
        loss.backward()
        optimizer.step()
        torch_xla.sync()
        return loss

    report = compare(step, x)
    assert report.ok, report
    assert report.checked > 10
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert [p.grad for p in model.parameters()] == [None] * 4
    assert not optimizer.state
    assert torch.equal(x, X)


def test_variables_get_their_values_back_even_after_an_error():
    class Options(dict):
        __getattr__ = dict.__getitem__

    state, cache, options, seen = X, None, Options(shift=X + 1), []

    def step(x, scale=X * 2, *, add=(X * 3).add):
        nonlocal state, cache
        seen.append((cache, {t.device.type for t in (state, scale, X, options.shift)}))
        state = cache = add(state * scale + X + options.shift)
        return state @ x

    originals = state, step.__defaults__, X, options.shift
    assert compare(step, X.T).ok
    assert seen == [(None, {"xla"}), (None, {"cpu"}), (None, {"xla"})]
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        compare(step, X)
    assert list(map(id, (state, step.__defaults__, X, options.shift))) == list(map(id, originals))
    assert cache is None


def test_empty_caches_stay_empty():
    class Cache:
        def __init__(self):
            self.layers = []

    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.cache = Cache()

        def forward(self, x, cache, seen):
            for layers in (self.cache.layers, cache.layers, seen["x"]):
                layers.append(x)
            return torch.cat(self.cache.layers + cache.layers + seen["x"])

    model, cache, seen = Decoder(), Cache(), {"x": []}
    assert compare(model, X, cache, seen=seen).ok
    assert (model.cache.layers, cache.layers, seen) == ([], [], {"x": []})


def test_the_random_state_stays(device):
    generator = torch.Generator()

    def seed():
        torch.manual_seed(1)
        torch_xla.manual_seed(1)
        generator.manual_seed(1)
        random.seed(1)
        np.random.seed(1)

    def draws():
        tensors = torch.rand(()), torch.rand((), generator=generator), torch.rand((), device=device)
        return [random.random(), np.random.rand(), *map(float, tensors)]

    seed()
    expected = draws()
    seed()
    report = compare(lambda x: nn.functional.dropout(x) + sum(draws()), X)
    assert draws() == expected
    assert report.ok, report
    assert "depend on random ops" in report.notes[0]


def test_a_fault_after_a_random_op_is_found(plant):
    plant(torch.ops.aten.sin.default, lambda y: y + 1)
    assert compare(lambda x: nn.functional.dropout(x).sin(), X).first.op == "aten.sin.default"


def test_masks_and_uninitialised_memory_are_no_difference():
    def program(x):
        masked = torch.empty_like(x).fill_(-math.inf).triu(1) + x
        return masked.softmax(1), x.sqrt()

    assert compare(program, X).ok


@pytest.mark.usefixtures("fixes")
@pytest.mark.parametrize(
    ("program", "x"),
    [
        (lambda x: x.topk(2), torch.ones(8)),
        (torch.argsort, torch.ones(40)),
        (torch.linalg.eigh, torch.tensor([[4.0, 1, 2], [1, -3, 1], [2, 1, 9]])),
    ],
)
def test_the_order_of_ties_and_the_sign_of_eigenvectors_are_free(program, x):
    report = compare(program, x)
    assert report.ok, report
    assert "other ties or signs" in report.notes[0]


def test_a_scripted_module():
    model = torch.jit.script(nn.Sequential(nn.Linear(4, 2)))
    report = Comparison(backward=True).compare(model, X)
    assert report.ok, report
    assert report.checked > 1
    assert [(p.is_cpu, p.grad) for p in model.parameters()] == [(True, None)] * 2


def test_a_scan_is_skipped():
    report = compare(nn.GRU(2, 2), torch.ones(2, 1, 2))
    assert report.ok, report
    assert "`scan`" in report.notes[0]


def test_a_program_that_never_reaches_the_device_says_so():
    assert "No op was checked" in str(compare(lambda: torch.ones(2).sin()))


def test_an_error_on_both_sides_is_the_programs_own():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        compare(torch.mm, X, X)


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: compare(X), TypeError, "function or a module"),
        (lambda: compare(sum, iter([X])), TypeError, "pass a list"),
        (lambda: compare(nn.LazyLinear(2), X), ValueError, "weight has no shape yet"),
        (lambda: Comparison(tolerances=1e-3), TypeError, "must map dtypes"),
        (lambda: Comparison(tolerances={"half": (1, 1)}), TypeError, "must be torch dtypes"),
        (lambda: Comparison(tolerances={torch.half: 1e-3}), ValueError, r"\(rtol, atol\)"),
        (lambda: Comparison(tolerances={torch.half: (-1, 0)}), ValueError, r"\(rtol, atol\)"),
        (lambda: Comparison(backward=True).compare(torch.sin, X), ValueError, "requires a grad"),
    ],
)
def test_bad_input(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()


def test_only_long_runs_show_progress(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", math.inf)
    compare(torch.sin, X)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    compare(torch.sin, X)
    assert "ops checked" in capsys.readouterr().err
