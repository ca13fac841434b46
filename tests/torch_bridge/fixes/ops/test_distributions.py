"""Gamma and other draws on the device. tests/parity and tests/xla_ops compare the distributions."""

import math

import pytest
import torch
import torch.nn.functional as F
import torch_xla
from torch import distributions, nn
from torch.utils.checkpoint import checkpoint
from torch_xla.debug import metrics

import torch_bridge
from counters import count, ops_run_on_host
from reference import assert_same

pytestmark = pytest.mark.usefixtures("fixes")
slow = pytest.mark.slow
NAN, INF = math.nan, math.inf

DRAWS = {
    "gamma": torch._standard_gamma,
    "dirichlet": torch._sample_dirichlet,
    "poisson": lambda x: torch.poisson(x * 50),
    "binomial": lambda x: torch.binomial(x * 90, x / 2),
    "cauchy": lambda x: x.clone().cauchy_(),
    "log_normal": lambda x: x.clone().log_normal_(),
    "geometric": lambda x: x.clone().geometric_(0.01),
}


def vae_loss(model, x, **options):
    posterior = distributions.Dirichlet(F.softplus(model["encoder"](x)) + 0.01, **options)
    prior = distributions.Dirichlet(torch.full((3,), 0.5, device=x.device), **options)
    error = F.mse_loss(model["decoder"](posterior.rsample()), x)
    return error + 0.01 * distributions.kl_divergence(posterior, prior).mean()


def vae_on(device):
    torch.manual_seed(0)
    model = nn.ModuleDict({"encoder": nn.Linear(3, 3), "decoder": nn.Linear(3, 3)})
    return model.to(device), torch.eye(3).repeat(1024, 1).to(device)


@slow
@pytest.mark.parametrize("autocast", [False, True])
def test_a_vae_with_a_dirichlet_prior_trains_in_one_execution_a_step(autocast, device):
    def train(place):
        model, x = vae_on(place)
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=1), []
        torch_xla.sync()
        for _ in range(40):
            count("ExecuteTime")
            metrics.clear_all()
            with torch.autocast("xla", torch.bfloat16, enabled=autocast):
                loss = vae_loss(model, x, validate_args=False)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            torch_xla.sync()
            work = count("ExecuteTime"), count("CompileTime"), ops_run_on_host()
            losses.append(loss.item())
        return work, sum(losses[-10:]) / 10, model["encoder"].weight.detach().cpu()

    (work, loss, weight), (_, cpus_loss, cpus_weight) = train(device), train("cpu")
    assert work == (1, 0, [])
    assert loss == pytest.approx(cpus_loss, rel=0.03)
    torch.testing.assert_close(weight, cpus_weight, rtol=0, atol=0.05)


@slow
def test_checking_its_arguments_only_reads_numbers_back(device, monkeypatch):
    # Any earlier use of torch.compile has turned the checks off.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    metrics.clear_counters()
    vae_loss(*vae_on(device)).backward()
    assert ops_run_on_host() == ["aten::_local_scalar_dense"]


@slow
@pytest.mark.parametrize("name", DRAWS)
def test_draws_follow_the_seed_and_the_state(name, device):
    def draw():
        result = DRAWS[name](x)
        torch_xla.sync()
        return tuple(result.tolist())

    x = torch.ones(16).to(device)
    metrics.clear_counters()
    torch.manual_seed(1)
    on_cpu, first, state, second = torch.get_rng_state(), draw(), torch.xla.get_rng_state(), draw()
    assert torch.equal(torch.get_rng_state(), on_cpu)
    torch.xla.set_rng_state(state)
    assert draw() == second != first
    torch.manual_seed(1)
    assert draw() == first
    assert ops_run_on_host() == []


@slow
@pytest.mark.parametrize("name", ["gamma", "cauchy"])  # torch has no rule for the first's shape
def test_compiled_draws_follow_the_seed(name, device):
    compiled, x = torch.compile(DRAWS[name], backend="openxla"), torch.ones(16).to(device)

    def draws():
        torch.manual_seed(1)
        return [tuple(compiled(x).tolist()) for _ in range(2)]

    first = draws()
    assert draws() == first
    assert first[0] != first[1]


@slow
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_draws_the_same_again(use_reentrant, device):
    def draw(x):
        return distributions.Gamma(x, x, validate_args=False).rsample().square()

    def gradient(fn):
        torch.manual_seed(2)
        x = torch.ones(16).to(device).requires_grad_()
        fn(x).sum().backward()
        torch_xla.sync()
        return x.grad

    assert_same(
        gradient(lambda x: checkpoint(draw, x, use_reentrant=use_reentrant)), gradient(draw)
    )


CERTAIN = {
    "gamma": (torch._standard_gamma, [0, 1e-30, -1, NAN, INF, 1e37]),
    "dirichlet": (
        torch._sample_dirichlet,
        [[0, 0], [1e-30, 1e-30], [0, 1e9], [NAN, 1e9], [INF, 1], [1e36, 3e36]],
    ),
    "0-d dirichlet": (torch._sample_dirichlet, 2.0),
    "poisson": (torch.poisson, [0, 1e-30, 1e18]),
    "binomial": (
        lambda x: torch.binomial(*x.T),
        [[0, NAN], [-1, 0.5], [5, NAN], [5, 0], [5, -1], [2.5, 2], [NAN, 1], [INF, 1], [0.5, 0.7]],
    ),
    "gamma's gradient": (
        lambda x: torch._standard_gamma_grad(*x.T),
        [[0, 1e-37], [1, 0], [NAN, 0.5], [NAN, 1], [1, NAN], [INF, INF], [1e30, 1e30]],
    ),
    "dirichlet's gradient": (
        lambda x: torch._dirichlet_grad(*x.T),
        [[0, 1, 2], [1, 1, 2], [1, 2, 2], [1e-37, 0, 1], [NAN, 1, 2], [0.5, 1, NAN]],
    ),
    "empty": (torch._standard_gamma, [[], []]),
}


@slow
@pytest.mark.parametrize("name", CERTAIN)
def test_where_chance_plays_no_part(name, device):
    draw, x = CERTAIN[name][0], torch.tensor(CERTAIN[name][1])
    torch.testing.assert_close(draw(x.to(device)).cpu(), draw(x), rtol=2e-6, atol=0, equal_nan=True)


@slow
def test_a_rate_that_the_cpu_refuses_gives_nan(device):
    assert torch.poisson(torch.tensor([-1, NAN]).to(device)).isnan().all()


@slow
def test_gradients_are_within_the_error_of_the_cpus_approximations(device):
    torch.manual_seed(0)
    a = 10 ** torch.empty(4000, 3).uniform_(-1, 2)
    for op, values, margin in [
        (torch._standard_gamma_grad, (a, torch._standard_gamma(a)), 1e-3),
        (torch._dirichlet_grad, (torch._sample_dirichlet(a), a, a.sum(1, True).expand_as(a)), 1e-2),
    ]:
        errors = (op(*(x.to(device) for x in values)).cpu() / op(*values) - 1).abs()
        assert errors.max() < margin
        assert errors.quantile(0.99) < margin / 5


@slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_compare_allows_for_those_approximations(dtype):
    def program(a, x):
        return torch._standard_gamma_grad(a, x * 9), torch._dirichlet_grad(x, a, a + 5)

    a, x = torch.linspace(1, 7, 32, dtype=dtype), torch.linspace(0.3, 0.7, 32, dtype=dtype)
    report = torch_bridge.compare(program, a, x)
    assert report.ok, report


@slow
def test_16_bits_which_the_cpu_refuses(device):
    dtype = torch.float16
    a = torch.tensor([0.125, 0.375], dtype=dtype).to(device).requires_grad_()
    torch.manual_seed(0)
    shares = distributions.Dirichlet(a, validate_args=False).rsample([2**14])
    mean = shares[:, 0].float().mean()
    mean.backward()
    torch_xla.sync()
    assert shares.dtype == dtype
    assert 0 < shares.min() < shares.max() < 1
    assert [mean.item(), *a.grad.tolist()] == pytest.approx([0.25, 1.5, -0.5], rel=0.06)
    with torch_bridge.enabled(strict=True), pytest.raises(NotImplementedError):
        torch._sample_dirichlet(a)


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: x.cauchy_(0, 0),
        lambda x: x.long().cauchy_(),
        lambda x: x.log_normal_(0, -1),
        lambda x: x.geometric_(1),
        lambda x: torch.poisson(x.long()),
        lambda x: torch.binomial(x, x[:2]),
        lambda x: torch.binomial(x, x.double()),
    ],
)
def test_bad_arguments_raise_as_on_the_cpu(draw, device):
    with pytest.raises(RuntimeError):
        draw(torch.ones(3))
    with pytest.raises(RuntimeError):
        draw(torch.ones(3).to(device))
