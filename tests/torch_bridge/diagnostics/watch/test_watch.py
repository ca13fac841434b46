import gc
import math

import numpy as np
import pytest
import torch
import torch_xla
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_xla.debug import metrics

import torch_bridge
from counters import count
from torch_bridge import watch_nonfinite


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


@pytest.fixture
def on_device(device):
    return lambda values, dtype=None: torch.tensor(values, dtype=dtype).to(device)


@pytest.mark.parametrize("place", ["xla", "cpu"])
def test_forward(line_of, place):
    model = nn.Sequential(nn.Tanh(), nn.Sequential(Root(), nn.Tanh()), Root())
    with watch_nonfinite() as watch:
        model(torch.tensor([1.0, -1.0]).to(place))
    first = watch.first
    assert (first.op, first.module, first.backward) == ("aten.sqrt.default", "1.0", False)
    assert line_of(first) == "return x.sqrt()"


def test_backward(line_of, on_device):
    x = on_device([0.0, 1.0]).requires_grad_()
    with watch_nonfinite() as watch:
        loss = (nn.Sequential(nn.Tanh(), Root())(x) * on_device([0.0, 1.0])).sum()
        assert watch.first is None
        loss.backward()
    assert x.grad.isnan().any()
    assert (watch.first.op, watch.first.module) == ("aten.div.Tensor", "1")
    assert watch.first.backward
    assert line_of(watch.first) == "return x.sqrt()"


@pytest.mark.parametrize("place", ["xla", "cpu"])
def test_a_nan_that_a_derivative_masks_hides_no_real_one(line_of, place):
    x = torch.zeros(2).to(place).requires_grad_()
    with watch_nonfinite() as watch:
        x.norm().backward()
        torch.autograd.grad(x.norm(), x, torch.ones(()).to(place))
        assert not x.grad.isnan().any()
        assert (watch.first, watch.inherited) == (None, None)
        spoiled = x.sqrt() * x
        (spoiled.sum() + x.norm()).backward()
    assert line_of(watch.first) == "spoiled = x.sqrt() * x"
    assert watch.first.backward


def test_a_nan_inside_a_checkpoint_counts_though_its_inputs_get_none():
    x, weight = torch.ones(2, requires_grad=True), torch.zeros(2, requires_grad=True)
    with watch_nonfinite() as watch:
        checkpoint(lambda x: x + weight.sqrt() * weight, x, use_reentrant=True).sum().backward()
    assert (x.grad.isnan().any(), weight.grad.isnan().any()) == (False, True)
    assert watch.first.op == "aten.div.Tensor"


@pytest.mark.parametrize("place", ["xla", "cpu"])
def test_a_nan_in_the_batch_is_inherited(line_of, place):
    clean, batch = torch.ones(2).to(place), torch.tensor([1.0, math.nan]).to(place)
    with watch_nonfinite() as watch:
        clean.exp()
        assert watch.inherited is None
        nn.Sequential(Root(), nn.Tanh())(batch).cpu().sum()
    assert watch.first is None
    assert (watch.inherited.op, watch.inherited.module) == ("aten.sqrt.default", "0")
    assert line_of(watch.inherited) == "return x.sqrt()"


def test_a_nan_made_in_the_block_is_not_inherited(on_device):
    with watch_nonfinite() as watch:
        on_device([-1.0]).sqrt().exp().cpu().sum()
    assert (watch.first.op, watch.inherited) == ("aten.sqrt.default", None)


def test_in_place_on_a_view(line_of, on_device):
    x = on_device([[1.0, -1.0], [1.0, 1.0]])
    with watch_nonfinite() as watch:
        x[0].log_()
    assert watch.first.op == "aten.log_.default"
    assert line_of(watch.first) == "x[0].log_()"


@pytest.mark.parametrize("place", ["xla", "cpu"])
@pytest.mark.parametrize(
    "program",
    [lambda x: torch._foreach_sqrt_([x]), lambda x: torch.sqrt(x, out=x * math.nan)],
    ids=["foreach", "out"],
)
def test_ops_that_write_their_result(place, program):
    x = torch.tensor([1.0, -1.0]).to(place)
    with watch_nonfinite() as watch:
        program(x)
    assert "sqrt" in watch.first.op


def test_the_watch_goes_on_after_a_scan(device):
    model, x = nn.GRU(2, 2).to(device), torch.ones(2, 1, 2, device=device)
    with watch_nonfinite() as watch:
        (model(x)[0] - 2).log()
    assert watch.first.op == "aten.log.default"


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.double, torch.cfloat])
@pytest.mark.parametrize("values", [0, [[1, 0]]])
def test_dtypes_and_shapes(on_device, dtype, values):
    x = on_device(values, dtype)
    with watch_nonfinite() as watch:
        on_device([], dtype).sin()
        x.mul(np.float32(2)).div(x)
    assert watch.first.op == "aten.div.Tensor"


def test_a_nan_that_was_there_raises_no_alarm(on_device):
    with watch_nonfinite() as watch:
        on_device([math.nan, 1.0]).exp().sum()
        on_device([1.0]) * math.nan
        on_device([1.0]) + torch.tensor(math.nan)
    assert watch.first is None


@pytest.mark.usefixtures("fixes")
@pytest.mark.parametrize("overflow", [False, True])
def test_masks_raise_no_alarm(device, overflow):
    scores = (torch.randn(4, 4) * 50).half().to(device).requires_grad_()
    with watch_nonfinite(overflow=overflow) as watch:
        allowed = torch.ones(4, 4, dtype=torch.bool, device=device).tril()
        masked = [
            scores.masked_fill(~allowed, -math.inf),
            scores + torch.full_like(scores, -math.inf).triu(1),
            scores + allowed.half().log(),
            scores + ~allowed * torch.full_like(scores, torch.finfo(torch.half).min),
            torch.where(allowed, scores, -math.inf),
        ]
        sum(x.softmax(1)[:, 0].sum() for x in masked).backward()
    assert watch.first is None


def test_a_full_mask_makes_a_nan(on_device):
    with watch_nonfinite() as watch:
        on_device([-math.inf, -math.inf]).softmax(0)
    assert watch.first.op == "aten._softmax.default"


@pytest.mark.parametrize(
    ("op", "program"),
    [
        ("aten.exp.default", lambda x: x.half().exp()),
        ("aten._to_copy.default", lambda x: (x * 1e3).half()),
        ("aten.mm.default", lambda x: x.half() @ x.half().T),
    ],
)
def test_overflow_is_an_option(on_device, op, program):
    for overflow in (False, True):
        with watch_nonfinite(overflow=overflow) as watch:
            program(on_device([[1.0, 300.0]]))
        assert (watch.first and watch.first.op) == (op if overflow else None)


def test_overflow_inside_stock_layer_norm_and_none_with_its_fix(on_device):
    model = nn.Sequential(nn.LayerNorm(2)).half().to("xla")
    x = on_device([[60000, 60000]], torch.half)
    with watch_nonfinite() as watch:
        model(x)
    assert (watch.first.op, watch.first.module) == ("aten.native_layer_norm.default", "0")
    with torch_bridge.enabled(), watch_nonfinite() as watch:
        model(x)
    assert watch.first is None


@pytest.fixture
def training(device):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(Root(), nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 1)).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)

        def step(value=2.0):
            loss = model(torch.full((2, 4), value).to(device)).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            torch_xla.sync()
            return loss.item()

        torch_xla.sync()
        return step

    return build


def test_the_first_alarm_outlasts_later_steps(training):
    step = training()
    with watch_nonfinite() as watch:
        step()
        assert watch.first is None
        step(-2.0)
        step()
    assert (watch.first.op, watch.first.module) == ("aten.sqrt.default", "0")


def test_watching_changes_no_result_and_adds_no_execution(training):
    def run(step):
        before = count("ExecuteTime")
        return [step() for _ in range(3)], count("ExecuteTime") - before

    plain, step = run(training()), training()
    with watch_nonfinite():
        assert run(step) == plain


def test_many_steps_neither_recompile_nor_grow(training):
    def usage():
        gc.collect()
        tensors = metrics.counter_value("CreateXlaTensor") - metrics.counter_value(
            "DestroyXlaTensor"
        )
        return count("CompileTime"), tensors, len(watch._tracer.sites)

    step, usages = training(), []
    with watch_nonfinite() as watch:
        for steps in (3, 20):
            for number in range(steps):
                step(2.0 + number)
            usages.append(usage())
    assert usages[0] == usages[1]
    assert watch.first is None


def test_a_loop_that_never_syncs_does_not_grow_the_graph(on_device):
    x, sizes = on_device([2.0, 3.0]), []
    with watch_nonfinite() as watch:
        for _ in range(8):
            x.sqrt().sum().item()
            alarms = list(watch._tracer._on_device[x.device])
            sizes.append(len(torch_xla._XLAC._get_xla_tensors_text(alarms).splitlines()))
    assert sizes[-1] == sizes[3]


def test_an_error_ends_the_watch(on_device):
    with pytest.raises(KeyError), watch_nonfinite() as watch:
        raise KeyError
    on_device([-1.0]).sqrt()
    assert watch.first is None
