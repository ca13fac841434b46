"""Ops that stock runs on the host, in forms that OpInfo lacks, and whole steps that use them."""

import pytest
import torch
import torch.nn.functional as F
import torch_xla
from torch import nn
from torch_xla.debug import metrics

import torch_bridge
from counters import count, ops_run_on_host
from reference import assert_same

pytestmark = pytest.mark.usefixtures("fixes")


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def longs(x, values):
    return torch.tensor(values).to(x.device)


def assigned(index, value):
    def program(x):
        result = x.clone()
        result[index(x.detach())] = value(x)
        return result

    return program


def rows_of(x):
    return longs(x, [[True, False, True], [False, False, True]])


def written_through_windows(size, step, part=lambda x: x):
    def program(x):
        result = x.clone()
        part(result).unfold(2, size, step).mul_(3)
        return result

    return program


def ctc(targets, steps, labels, **options):
    return lambda x: F.ctc_loss(
        x.view(4, 2, 6).log_softmax(2), longs(x, targets), steps, labels, **options
    )


def weight_normed(x):
    return torch._weight_norm(x, x[:1, :1, :] + 2, 2), torch._weight_norm(x, x[:, :1, :1], 0)


PROGRAMS = {
    "a number by mask": assigned(lambda x: x > 0, lambda x: -torch.inf),
    "one row by mask": assigned(rows_of, lambda x: x[0, 0].exp()),
    "rows by mask": assigned(rows_of, lambda x: x[1].exp()),
    "columns by mask": assigned(lambda x: (slice(None), rows_of(x)[0]), lambda x: x[0, :2] * 2),
    "added by mask": lambda x: x.index_put([rows_of(x)], x[0], accumulate=True),
    "windows with gaps": written_through_windows(2, 3),
    "windows with a rest": written_through_windows(3, 3, lambda x: x[1:]),
    "a short last gap": written_through_windows(3, 5),
    "long windows": lambda x: x.flatten().repeat(2).unfold(0, 70, 1),
    "fold": lambda x: F.fold(x.view(1, 8, 6), (4, 4), 2, (1, 2), (0, 1), (1, 2)),
    "ctc, in a row": ctc([1, 1, 2], [4, 3], [2, 1]),
    "ctc, an empty target": ctc([[3, 1], [0, 0]], [3, 2], [2, 0], blank=5, reduction="none"),
    "ctc, no alignment": ctc([[1, 1, 1], [2, 3, 0]], [4, 4], [3, 2], zero_infinity=True),
    "weight_norm": lambda x: torch.cat(weight_normed(x)),
    "repeat_interleave": lambda x: x.repeat_interleave(longs(x, [0, 4, 0]), 1, output_size=4),
    "antialias": lambda x: F.interpolate(x[None], (2, 3), mode="bicubic", antialias=True),
    "rrelu in place": lambda x: F.rrelu(x.clone(), 0.5, 0.5, training=True, inplace=True),
    "bits": lambda x: x + x.detach().view(torch.uint8).flip(0).view(torch.float32),
    "the minor that fails": lambda x: x + torch.linalg.cholesky_ex(x.detach()[..., :3].exp())[1][0],
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_result_and_gradient(program, device):
    def run(x):
        result = program(x.requires_grad_())
        return result, torch.autograd.grad(result, x, noise(*result.shape).to(x.device))

    metrics.clear_counters()
    got = run(noise(2, 3, 8).to(device))
    assert ops_run_on_host() == []
    assert_same(got, run(noise(2, 3, 8)))


def test_a_mask_under_inference_mode(device):
    def run(x):
        with torch.inference_mode():
            return PROGRAMS["rows by mask"](x)

    metrics.clear_counters()
    assert_same(run(noise(2, 3, 8).to(device)), run(noise(2, 3, 8)))
    assert ops_run_on_host() == []


@pytest.mark.parametrize("lengths", [([5, 4], [1, 1]), ([4, 4], [3, 1]), ([4], [1])])
def test_ctc_refuses_lengths_that_do_not_fit(lengths, device):
    with pytest.raises(RuntimeError):
        ctc([[1, 2], [3, 4]], *lengths)(noise(48).to(device))


@pytest.mark.parametrize("flat", [True, False])
def test_ctc_compiles_once_for_targets_of_any_length(flat, device):
    def run(x, length):
        targets = (torch.arange(2 * length) % 5 + 1).view(-1 if flat else (2, length))
        losses = ctc(targets.tolist(), [4, 4], [length, length], zero_infinity=True)
        result = losses(x.requires_grad_())
        return result, torch.autograd.grad(result, x)

    compiles = []
    for length in (1, 2, 3, 4):
        got = run(noise(48).to(device), length)
        torch_xla.sync()
        assert_same(got, run(noise(48), length))
        compiles.append(count("CompileTime"))
    assert len(set(compiles)) == 1


def test_ctc_takes_no_padding_for_a_label(device):
    steps, labels = torch.tensor([[4, 4], [3, 1]]).to(device)
    losses = ctc([[1, 2], [3, 4]], steps, labels, reduction="none")(noise(48).to(device))
    assert losses.isnan().tolist() == [True, False]


@pytest.mark.parametrize("op", [torch.ctc_loss, lambda *a: torch.ops.aten._ctc_loss(*a)[0]])
def test_a_compiled_ctc_sees_new_targets(op, device):
    def loss(x, targets):
        return op(x.log_softmax(2), targets, [4, 4], [2, 2])

    x, compiled = noise(4, 2, 6), torch.compile(loss, backend="openxla")
    for targets in torch.tensor([[[1, 2], [3, 4]], [[5, 1], [2, 2]]]):
        assert_same(compiled(x.to(device), targets.to(device)), loss(x, targets))


def test_draws_without_replacement_follow_the_weights(device):
    draws = torch.multinomial(torch.tensor([6.0, 3, 1, 0]).repeat(4000, 1).to(device), 3).cpu()
    assert (draws.sort().values == torch.arange(3)).all()
    assert (draws[:, 0].bincount() / 4000).tolist() == pytest.approx([0.6, 0.3, 0.1], abs=0.04)


def speech(model, x, turn):
    spectrogram = torch.stft(x.view(2, -1), 8, 4, window=x.new_ones(8), return_complex=True)
    log_probs = model(spectrogram.abs()[:, :4, :, None]).squeeze(3).permute(2, 0, 1).log_softmax(2)
    return F.ctc_loss(
        log_probs, longs(x, [[1, 1, 1], [1, 1, 0]]), [20 - turn, 9], [3, 1 + turn % 2]
    )


def warping(model, x, turn):
    flow = F.interpolate(model(x), scale_factor=2, mode="bicubic").permute(0, 2, 3, 1)
    return F.grid_sample(x, flow.tanh(), align_corners=False).square().mean()


@pytest.mark.parametrize("loss_of", [speech, warping])
def test_a_training_step_is_one_execution(loss_of, device):
    model, x = nn.Conv2d(4, 2, 1).to(device), noise(2, 4, 5, 5).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch_xla.sync()
    for turn in range(3):
        count("ExecuteTime")
        metrics.clear_all()
        loss_of(model, x, turn).backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()
    assert (count("ExecuteTime"), count("CompileTime"), ops_run_on_host()) == (1, 0, [])


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64])
@pytest.mark.parametrize("options", [(8, 0, 7), (100, -120, 120), (3,)])
def test_histc_counts_integers_which_the_cpu_refuses(dtype, options, device):
    x = torch.tensor([-128, -1, 0, 0, 3, 6, 7, 7, 8, 119, 127], dtype=dtype)
    metrics.clear_counters()
    assert_same(x.to(device).histc(*options).cpu(), x.double().histc(*options).to(dtype))
    assert ops_run_on_host() == []
    with torch_bridge.enabled(strict=True), pytest.raises(NotImplementedError):
        x.to(device).histc(*options)


@pytest.mark.parametrize("options", [(0,), (9,), (9, False), (9, True, 4.0)])
def test_kaiser_window(options, device):
    window = torch.kaiser_window(*options, device=device)
    assert window.device == device
    assert_same(window.cpu(), torch.kaiser_window(*options))
