"""torch_xla's other modes: eager, and those that an environment variable turns on."""

import pytest
import torch
import torch_xla
from torch_xla.debug import metrics

from counters import count
from reference import assert_same

PRELUDE = """
    import math, torch, torch_bridge
    INF, NAN = math.inf, math.nan
"""
# Each of `programs` must give the CPU's dtype, and its values to the precision of bfloat16.
AGAINST_THE_CPU = """
    import torch_xla
    device = torch_xla.device()
    torch_bridge.enable()
    x = torch.tensor([[2.0, 0.5, -1.0, 4.0], [0.25, 3.0, 1.0, -2.0]])
    for name, program in programs.items():
        got, want = {name: program(x.to(device)).cpu()}, {name: program(x)}
        torch.testing.assert_close(got, want, rtol=2**-7, atol=2**-7)
"""


@pytest.fixture
def eagerly(fixes):
    with torch_xla.experimental.eager_mode_context(True):
        yield


@pytest.mark.usefixtures("eagerly")
class TestEagerMode:
    def test_a_result_whose_shape_torch_xla_gets_wrong(self, device):
        x = torch.arange(1.0, 9).view(2, 2, 2)
        assert_same(torch.linalg.svdvals(x.to(device)), torch.linalg.svdvals(x))

    def test_a_step_of_many_results_compiles_once(self, device):
        def compilations(sizes):
            weights = [torch.ones(size).to(device).requires_grad_() for size in sizes]
            for weight in weights:
                weight.grad = torch.ones(weight.shape).to(device)
            metrics.clear_all()
            torch.optim.AdamW(weights, lr=0.5, weight_decay=0).step()
            assert_same(weights[-1].detach(), torch.full([sizes[-1]], 0.5))
            return count("EagerOpCompileTime")

        compilations([7])  # the ops that make the state
        assert compilations([7] * 6) == 1

    def test_calls_that_differ_only_in_wiring(self, device):
        def program(p, q):
            return [torch.lerp(p, q, weight) for weight in (p, q)]

        p, q = torch.tensor([2.0, 3.0]), torch.tensor([5.0, 7.0])
        assert_same(program(p.to(device), q.to(device)), program(p, q))

    def test_sampling_from_two_sizes(self, device):
        for size in (300, 5):
            draws = torch.multinomial(torch.ones(size).to(device), size)
            assert sorted(draws.tolist()) == list(range(size))


@pytest.mark.slow
def test_xla_use_bf16(run_python):
    done = run_python(
        PRELUDE
        + """
    import torch_xla
    torch_bridge.enable()
    x = torch.tensor([NAN, INF, 2.0]).to(torch_xla.device()).requires_grad_()
    y = x.nan_to_num(nan=-INF)
    y.sum().backward()
    print(y.dtype, y.tolist(), x.grad.tolist(), (x.clamp(max=2.5) * 2).tolist())
    print(torch_bridge.ops.amax(x[1:].detach()).cpu(), x[2:].double().logsumexp(0).dtype)
    """,
        XLA_USE_BF16="1",
    )
    assert done.stdout.splitlines()[-2:] == [
        f"torch.float32 [-inf, {255 * 2.0**120}, 2.0] [0.0, 0.0, 1.0] [nan, 5.0, 4.0]",
        "tensor(inf) torch.float64",
    ]


@pytest.mark.slow
def test_xla_use_bf16_may_be_set_after_work_on_integers(run_python):
    program = """
    import os, torch_xla
    torch_bridge.enable()
    torch_xla.core.xla_model.rendezvous("start")
    assert torch.tensor([3, 7]).to(torch_xla.device()).cumsum(0).argmax().item() == 1
    os.environ["XLA_USE_BF16"] = "1"
    assert (torch.tensor([256.0]).to(torch_xla.device()) + 1).item() == 256
    """
    run_python(PRELUDE + program)


@pytest.mark.slow
def test_training_and_drawing_under_xla_use_bf16(run_python):
    program = """
    import torch_xla, torch.nn.functional as F
    from torch.testing import assert_close
    device = torch_xla.device()
    torch_bridge.enable()

    def resumed(kind, place):
        weight = torch.zeros(2).to(place).requires_grad_()
        weight.grad = torch.ones(2).to(place)
        optimizer = kind([weight], lr=1.0, fused=True)
        optimizer.step()
        saved = optimizer.state_dict()
        saved["state"][0]["step"] = torch.tensor(1001.0)
        optimizer.load_state_dict(saved)
        for found_inf in (0.0, 1.0, 0.0):
            optimizer.found_inf = torch.tensor(found_inf).to(place)
            optimizer.step()
        assert optimizer.state[weight]["step"].item() == 1003
        return weight.detach().cpu()

    for kind in (torch.optim.AdamW, torch.optim.Adagrad):
        assert_close(resumed(kind, device), resumed(kind, "cpu"), rtol=2**-6, atol=0)

    def ctc_gradient(x):
        labels = (torch.arange(50) % 7 + 1).to(x.device)
        loss = F.ctc_loss(x.requires_grad_(), labels, [200], [50], reduction="sum")
        return torch.autograd.grad(loss, x)[0].cpu()

    x = torch.arange(1600.0).sin().view(200, 1, 8).log_softmax(2).bfloat16().float()
    assert_close(ctc_gradient(x.to(device)), ctc_gradient(x), rtol=0, atol=2**-7)

    def assert_frequency(events, p):
        found, mean = events.cpu().count_nonzero(), p * events.numel()
        assert abs(found - mean) < 5 * mean**0.5, (found, mean)

    for dtype in (torch.float32, torch.bfloat16):
        ones = torch.ones(2**18, dtype=dtype).to(device)
        assert_frequency(F.dropout(ones, 0.001) == 0, 0.001)
        assert_frequency(torch.bernoulli(ones / 1024), 2**-10)
        assert_frequency(ones.clone().bernoulli_(ones[:1] / 1024), 2**-10)
        assert_frequency(ones.clone().exponential_(2) > 3.5, math.exp(-7))
        assert torch.rand_like(ones).max() < 1
        assert_frequency(torch.multinomial(ones[:1000], 2**16, True) == 777, 0.001)
        for count in (1, 2):
            drawn = torch.multinomial(ones.view(-1, 256), count)
            assert drawn.dtype == torch.int64
            assert_frequency(drawn >= 128, 0.5)
    """
    run_python(PRELUDE + program, XLA_USE_BF16="1")


@pytest.mark.slow
def test_32_bit_longs_and_dynamic_shapes(run_python):
    done = run_python(
        PRELUDE
        + """
    import torch_xla
    torch_bridge.enable()
    x = torch.tensor([1.0, NAN, 0.0]).to(torch_xla.device())
    order = x.sort().indices
    print(x.argmax().item(), order.dtype, (order * 2).cumsum(0).tolist())
    found = torch.nonzero(x)
    print(isinstance(found.size(0), torch.SymInt), (found.float().relu() * 2).sum().item())
    """,
        XLA_USE_32BIT_LONG="1",
        XLA_EXPERIMENTAL="nonzero",
    )
    assert done.stdout.splitlines()[-2:] == ["1 torch.int64 [4, 4, 6]", "True 2.0"]


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["XLA_USE_BF16", "XLA_DOWNCAST_BF16"])
def test_ops_that_cannot_compute_in_bfloat16(flag, run_python):
    programs = """
    programs = {
        "polar": lambda x: torch.polar(x.abs(), x),
        "complex": lambda x: torch.complex(x, -x),
        "rfft": torch.fft.rfft,
        "bitcast": lambda x: x.view(torch.int16),
        "cholesky_inverse": lambda x: torch.cholesky_inverse(x[:, :2].tril().double()),
        "histc": lambda x: (x + 100).histc(97, 3, 105),
    }
    """
    run_python(PRELUDE + programs + AGAINST_THE_CPU, **{flag: "1"})


@pytest.mark.slow
def test_casts_of_32_bit_longs(run_python):
    programs = """
    from torch_xla.experimental.fori_loop import fori_loop

    def doubled_twice(x):
        start, stop = torch.tensor([0, 2]).to(x.device)
        return x * 4 if x.is_cpu else fori_loop(start, stop, lambda x: x * 2, x)[1]

    programs = {
        "from": lambda x: x.argmax(1).float(),
        "to": lambda x: x.long(),
        "copy": lambda x: x[:, 0].clone().copy_(x.argmax(1)),
        "indices": lambda x: x[x.argmax(1).int() % 2, x.argmax(1)],
        "loop": doubled_twice,
    }
    """
    run_python(PRELUDE + programs + AGAINST_THE_CPU, XLA_USE_32BIT_LONG="1")


@pytest.mark.slow
def test_without_functionalization(run_python):
    programs = """
    def trained(x):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3)).to(x.device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.25)
        model(x).amax(1).sum().backward()
        optimizer.step()
        return torch.cat([model[1].bias.detach(), model[1].running_mean])

    programs = {"diag": lambda x: x[0].diag(), "trained": trained}
    """
    run_python(PRELUDE + programs + AGAINST_THE_CPU, XLA_DISABLE_FUNCTIONALIZATION="1")


@pytest.mark.slow
def test_doctor_under_spmd(run_python):
    done = run_python(["-m", "torch_bridge", "doctor", "argmax"], XLA_USE_SPMD="1")
    assert "XLA device: CPU" in done.stdout
