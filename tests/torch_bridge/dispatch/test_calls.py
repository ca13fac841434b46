"""What holds for every way of reaching a fix."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch_xla
from torch_xla.debug import metrics

import torch_bridge
from counters import count
from reference import assert_same
from torch_bridge._dispatch.examples import edge_values, with_gradient

INF = math.inf


@pytest.fixture(scope="module", autouse=True)
def _fixes():
    with torch_bridge.enabled():
        yield


def in_a_view(x):
    x[1:, ::2].nan_to_num_(neginf=-7)
    return x


def into_out(x):
    out = x.new_empty(0)
    torch.nan_to_num(x, nan=-INF, out=out)
    return out


def into_two_outs(x):
    return torch.max(x, 1, out=(x.new_empty(4), x.new_empty(4, dtype=torch.int64)))


def in_inference_mode(x):
    with torch.inference_mode():
        return x.amax(1)


def batch_norm_statistics(x):
    mean, variance = x.new_zeros(6), x.new_ones(6)
    return F.batch_norm(x[2:], mean, variance, training=True), mean, variance


def low_pass(x):
    spectrum = torch.fft.rfft(x[3])
    spectrum[2:] = 0
    return torch.fft.irfft(spectrum)


def second_derivative(x):
    x = x[3].clone().requires_grad_()
    (first,) = torch.autograd.grad(F.elu(x).logsumexp(0), x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), x)


@pytest.mark.parametrize(
    "program",
    [
        lambda x: x.nan_to_num_(nan=INF),
        in_a_view,
        into_out,
        into_two_outs,
        in_inference_mode,
        batch_norm_statistics,
        second_derivative,
        lambda x: x.T[::2].amax(1),
        lambda x: x[0].expand(3, 6).cummax(0),
        lambda x: x.nan_to_num(np.float32(2), np.int64(3)),
        lambda x: x.clamp(max=np.float64(1)),
        lambda x: torch.maximum(x.half(), torch.tensor(1e6, dtype=torch.float64)),
        lambda x: torch.fmin(x[3].to(torch.int8), x[0]),
        lambda x: (x[3].long() + 2**60) // 7,
        lambda x: (x[3] > 0) * x[3].to(torch.uint8),
        lambda x: torch.vmap(torch.amax)(x),
        lambda x: F.mse_loss(x[3].half(), x[2].bfloat16()),
        lambda x: torch.func.jacrev(torch.cdist)(x[2:], x[2:].flip(1), 3),
        lambda x: [torch.special.zeta(y, 0.1) for y in (x[3].abs() + 2, x[3].long().abs() + 2)],
        lambda x: torch.special.zeta(300, x[3].abs().byte() + 1),
        lambda x: torch.func.jacrev(torch.cdist)(x[2:], x.new_zeros(0, 3, 6), 3),
        lambda x: torch.nn.utils.get_total_norm([x[2].half(), x[3].half()]),
        lambda x: x.view(2, 3, 4).diagonal(-1, -3, 1),
        lambda x: torch.linalg.svdvals(x[3].view(3, 2, 1)),
        with_gradient(lambda x: x[2:].amin()),
        with_gradient(lambda x: torch.fft.irfft(torch.fft.rfft(x[3]))[1:4]),
        with_gradient(low_pass),
        lambda x: with_gradient(torch.nn.GELU("tanh"))(x.half()),
        # By rows, as the CPU's vector loops disagree with its scalar ones at NaN and -0.0.
        lambda x: [with_gradient(fn)(row) for fn in (F.hardswish, torch.logit) for row in x],
        with_gradient(lambda x: torch.cdist(x, x[2:].detach(), INF)),
        lambda x: (F.embedding_bag(x.new_zeros(1, 2, dtype=int) + 2, x, max_norm=1.0), x),
        with_gradient(lambda x: x[0].flip(0).roll(2).cumprod(0)),
    ],
)
def test_every_form_of_call(program, device):
    assert_same(program(edge_values(torch.float32).to(device)), program(edge_values(torch.float32)))


@pytest.mark.parametrize(
    "program",
    [
        lambda x: x.amax(2),
        lambda x: x[:0].amax(0),
        lambda x: x.topk(7),
        lambda x: x.hypot(x.T),
        lambda x: x.long().nextafter(x.long()),
        lambda x: x.half().clamp(max=1e6),
        lambda x: x.long() ** -1,
        lambda x: F.layer_norm(x, [4]),
        lambda x: x.new_zeros(300, 300).cummax(2),
    ],
)
def test_raises_what_the_cpu_raises(program, device):
    x = edge_values(torch.float32)
    with pytest.raises((RuntimeError, IndexError)) as on_cpu:
        program(x)
    with pytest.raises(on_cpu.type):
        program(x.to(device))
    assert_same(x.to(device).amax(1), x.amax(1))


def test_names_an_operand_on_the_wrong_device(device):
    with (
        torch_bridge.enabled(strict=True),
        pytest.raises(RuntimeError, match=r"`other` is on cpu. Move it"),
    ):
        torch.fmax(torch.ones(2, device=device), torch.ones(2))


@pytest.mark.parametrize(
    "step",
    [
        lambda x, value: x.nan_to_num(value, 1.0, 0.0),
        lambda x, value: x.clamp(value, 2.5),
        lambda x, value: x * value,
        lambda x, value: torch_bridge.ops.nan_to_num(x, value),
    ],
)
def test_four_scalars_compile_once(step, device):
    x = edge_values(torch.float32).repeat(5, 1)
    on_device = x.to(device)
    metrics.clear_all()
    results = [step(on_device, value).cpu() for value in (0.0, 1.0, 2.5, -INF)]
    assert count("CompileTime") == 1
    assert not torch.allclose(results[0], results[1], equal_nan=True)


def test_compiled_graphs_hold_the_fixes(device):
    def program(x):
        return x.nan_to_num(nan=-INF).amax(1), F.layer_norm(x[2:], [6]), x.argmax(1)

    x = edge_values(torch.float16)
    assert_same(torch.compile(program, backend="openxla")(x.to(device)), program(x))


def test_an_op_that_a_compiled_function_runs_eagerly(device):
    def program(x):
        try:
            torch._dynamo.graph_break()
        finally:
            peaks = x.amax(1)
        return peaks

    x = edge_values(torch.float32)
    assert_same(torch.compile(program, backend="openxla")(x.to(device)), x.amax(1))


def test_autocast(device):
    def program(x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return (x[2:] @ x[2:].T).where(x[1, :2] > 0, -INF).amax(1)

    x = edge_values(torch.float32)
    assert_same(program(x.to(device)), program(x))


def test_a_step_of_ops_that_stock_runs_on_the_host_is_one_execution(device):
    x, index = edge_values(torch.float32).to(device), torch.tensor([0, 0, 1, 1]).to(device)
    torch_xla.sync()
    before = count("ExecuteTime")
    pooled = torch.logaddexp(x.amax(1), x.nansum(1))
    pooled.scatter_reduce(0, index, x.nanmedian(1).values, "mean").cpu()
    assert count("ExecuteTime") == before + 1
