"""Fake quantization, which must pick the CPU's very levels."""

import copy
import math

import pytest
import torch
import torch_xla
from torch import nn
from torch.ao import quantization
from torch_xla.debug import metrics

from counters import count, ops_run_on_host
from reference import assert_same

pytestmark = [
    pytest.mark.usefixtures("fixes"),
    pytest.mark.filterwarnings("ignore:torch.ao.quantization is deprecated"),
    pytest.mark.filterwarnings("ignore:Please use quant_min"),
]
slow = pytest.mark.slow
NAN, INF = math.nan, math.inf


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def network(version=1):
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(12, 2)
    model = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig(version=version)
    return quantization.prepare_qat(model)


def train(model, x):
    model(x).square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.zero_grad()
    torch_xla.sync()


@slow
def test_a_default_network_trains_as_on_the_cpu_in_one_execution_a_step(device):
    theirs, ours = network(), network().to(device)
    for turn, x in enumerate(noise(5, 4, 2, 3, 3)):
        for model in (theirs, ours) if turn == 3 else ():
            model.apply(quantization.disable_observer)
            torch_xla.sync()
        train(theirs, x)
        count("ExecuteTime")
        metrics.clear_all()
        train(ours, x.to(device))
        assert (count("ExecuteTime"), ops_run_on_host()) == (1, [])
        assert turn < 2 or not count("CompileTime")
        assert_same(ours.state_dict(), theirs.state_dict())
    assert_same(*(quantization.convert(model.cpu().eval())[4].scale for model in (ours, theirs)))


@slow
def test_observers_in_python_only_read_numbers_back(device):
    theirs, ours, x = network(0), network(0).to(device), noise(4, 2, 3, 3)
    metrics.clear_counters()
    train(theirs, x)
    train(ours, x.to(device))
    assert ops_run_on_host() == ["aten::_local_scalar_dense"]
    assert_same(ours.state_dict(), theirs.state_dict())


@slow
@pytest.mark.parametrize("mode", ["autocast", "compiled"])
def test_a_network_in_other_modes(mode, device):
    theirs, x = network(), noise(4, 2, 3, 3)
    theirs(x)  # gives the observers their sizes
    ours = copy.deepcopy(theirs).to(device)
    run = torch.compile(ours, backend="openxla") if mode == "compiled" else ours
    with torch.autocast("xla", torch.bfloat16, enabled=mode == "autocast"):
        got = run(x.to(device) * 2)
    want = theirs(x * 2)
    for result in (got, want):
        result.sum().backward()
    torch_xla.sync()
    margin = 0.05 if mode == "autocast" else 1e-5  # the CPU's observer refuses bfloat16
    torch.testing.assert_close(got.float().cpu(), want, rtol=margin, atol=margin)
    for mine, other in zip(ours.buffers(), theirs.buffers(), strict=True):
        torch.testing.assert_close(mine.cpu().float(), other.float(), rtol=margin, atol=margin)
    assert ours[1].weight.grad.isfinite().all()


def edges_and_ties(dtype):
    row = torch.cat([torch.tensor([NAN, INF, -INF, 1e30, -0.0]), torch.arange(-40, 40) * 0.05])
    return torch.cat([row, noise(99)]).repeat(3, 1).to(dtype)


FORMS = {
    "numbers": lambda x, s, z: torch.fake_quantize_per_tensor_affine(x, 0.1, 3, -8, 7),
    "tensors": lambda x, s, z: torch.fake_quantize_per_tensor_affine(x, s[0], z[:1], -8, 7),
    "channels": lambda x, s, z: torch.fake_quantize_per_channel_affine(x.T, s, z.int(), 1, -8, 7),
    "fractions": lambda x, s, z: torch.fake_quantize_per_channel_affine(x, s, z, 0, -8, 7),
    "above 0": lambda x, s, z: torch.fake_quantize_per_channel_affine(
        x, s, z.int().abs() + 2, 0, 2, 15
    ),
}
LEARNABLE = {
    "tensor": lambda x, s, z: torch._fake_quantize_learnable_per_tensor_affine(
        x, s[1:2], z[1:2], -8, 7, 0.5
    ),
    "channels": lambda x, s, z: torch._fake_quantize_learnable_per_channel_affine(
        x, s, z * 3, 0, -8, 7, 0.5
    ),
}


def outcome(form, x, place):
    values = x, torch.tensor([0.1, 0.25, 0.3]), torch.tensor([3.25, -1.75, 0.5])
    values = [value.clone().to(place) for value in values]
    leaves = [leaf.requires_grad_() for leaf in values[: 3 if form in LEARNABLE.values() else 1]]
    result = form(*values)
    gradients = torch.autograd.grad(result, leaves, noise(*result.shape).to(place, result.dtype))
    torch_xla.sync()
    return [part.detach().cpu() for part in (result, *gradients)]


@slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("name", FORMS)
def test_levels_and_gradients_are_exact(name, dtype, device):
    metrics.clear_counters()
    got, want = (outcome(FORMS[name], edges_and_ties(dtype), place) for place in (device, "cpu"))
    assert ops_run_on_host() == []
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@slow
@pytest.mark.parametrize("name", LEARNABLE)
def test_learnable_parameters(name, device):
    metrics.clear_counters()
    x = edges_and_ties(torch.float32)
    assert_same(outcome(LEARNABLE[name], x, device), outcome(LEARNABLE[name], x, "cpu"))
    assert ops_run_on_host() == []


def observed(x, place, levels, *, by_row=True, symmetric=False, switches=(1, 1)):
    bounds = torch.empty(2, 0) if by_row else torch.tensor([INF, -INF])
    state = [part.clone().to(place) for part in (*bounds, torch.ones(1), torch.zeros(1).int())]
    on = [torch.tensor([switch]).to(place) for switch in switches]
    result = torch.fused_moving_avg_obs_fake_quant(
        x.to(place), *on, *state, 0.25, *levels, 0, by_row, symmetric
    )
    torch_xla.sync()
    return [part.cpu() for part in (result, *state)]


@slow
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("levels", [(0, 255), (0, 127), (-128, 127), (-127, 127), (0, 15)])
def test_an_observer_picks_the_cpus_scale_and_zero_point(levels, symmetric, device):
    sizes = torch.logspace(-8, 6, 500)[:, None]
    even = torch.tensor([-1.0, 1]) * sizes  # their zero point lies between two levels
    x = torch.cat([noise(500, 2) * sizes, even, torch.zeros(1, 2)])
    metrics.clear_counters()
    got, want = (observed(x, place, levels, symmetric=symmetric) for place in (device, "cpu"))
    assert ops_run_on_host() == []
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@slow
@pytest.mark.parametrize("switches", [(1, 1), (0, 1), (1, 0), (0, 0)])
@pytest.mark.parametrize("last", [3, NAN, INF, -INF])
def test_an_observers_switches_and_edges(last, switches, device):
    x, options = torch.tensor([-1.0, 0.3, last]), {"by_row": False, "switches": switches}
    assert_same(observed(x, device, (0, 127), **options), observed(x, "cpu", (0, 127), **options))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 9, -8, 7),
        lambda x: torch.fake_quantize_per_tensor_affine(x.long(), 0.1, 0, -8, 7),
        lambda x: torch.fake_quantize_per_tensor_affine(x, x[0], x[0], -8, 7),
        lambda x: torch.fake_quantize_per_channel_affine(x, x[0], x[0], 0, -8, 7),
        lambda x: torch.fake_quantize_per_channel_affine(x, x[0], x[0].long(), 1, -8, 7),
        lambda x: torch.fake_quantize_per_channel_affine(x, x[0], x[0], 1, 7, -8),
    ],
)
def test_bad_arguments_raise_as_on_the_cpu(call, device):
    with pytest.raises(RuntimeError) as theirs:
        call(torch.ones(2, 3))
    with pytest.raises(type(theirs.value)):
        call(torch.ones(2, 3).to(device))
