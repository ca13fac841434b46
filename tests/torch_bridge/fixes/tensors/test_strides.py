"""`as_strided` on views, which show the program the strides that they have on the CPU."""

import contextlib

import pytest
import torch

import torch_bridge
from reference import assert_same

pytestmark = pytest.mark.usefixtures("fixes")

VIEWS = {
    "rows": lambda x: x[1:],
    "columns": lambda x: x[:, 1:11],
    "steps": lambda x: x[:, ::2],
    "transposed": lambda x: x.T,
    "selected": lambda x: x.view(3, 2, 12)[:, 1],
    "expanded": lambda x: x[2].expand(3, 12),
    "of a product": lambda x: (x.view(2, 3, 12) @ x.new_ones(12, 9)).view(6, 9)[:, 1:],
    "reshaped copy": lambda x: x.T.reshape(4, 18),
}


def frames(x):
    rows, along = x.stride()
    return x.as_strided((len(x), 2, 3), (rows, 2 * along, along))


def frames_of_contiguous(x):
    return x.contiguous().as_strided((len(x), 2, 3), (x.shape[1], 2, 1))


def spectrogram(x):
    window = torch.ones(4, device=x.device)
    return torch.view_as_real(torch.stft(x, 4, 2, window=window, center=False, return_complex=True))


def with_gradient(program, device):
    x = torch.arange(72.0).view(6, 12).clone().to(device).requires_grad_()
    result = program(x)
    return [result.detach(), *torch.autograd.grad(result.square().sum(), x)]


@pytest.mark.parametrize("use", [frames, frames_of_contiguous, spectrogram])
@pytest.mark.parametrize("view", VIEWS.values(), ids=list(VIEWS))
def test_strides_that_follow_from_the_view(view, use, device):
    def program(x):
        return use(view(x))

    assert_same(with_gradient(program, device), with_gradient(program, "cpu"))


@pytest.mark.parametrize(
    "program",
    [
        lambda x: x[:, 1:9].as_strided((2, 2), (12, 1)),
        lambda x: x.T.as_strided((2, 2), (1, 12)),
        lambda x: x[:, 3].as_strided((2, 2), (12, 1)),
        lambda x: x.T.as_strided([3], [sum(x.T.stride())]),
        lambda x: x[:, :6].T.contiguous().as_strided((2, 2), (6, 1)),
        lambda x: x[1:3].as_strided((2, 2), (1, 2), 0),
        lambda x: x[2].as_strided((2, 2), (1, 2), 26),
        lambda x: x[2:4].as_strided((2, 2), (1, 2), x[2:4].storage_offset()),
        lambda x: x[:, :6].T.as_strided((2, 2), (2, 3)),
        lambda x: torch.as_strided(x[:, 1:], (2, 2), (11, 1)),
        lambda x: x[2].as_strided((2, 2), (1, 2), x[2].storage_offset() + 1),
    ],
)
def test_strides_and_offsets_written_out(program, device):
    assert_same(with_gradient(program, device), with_gradient(program, "cpu"))


@pytest.mark.parametrize("name", ["rows", "columns", "steps", "transposed", "selected"])
def test_a_write_reaches_the_base(name, device):
    def written(x):
        view = VIEWS[name](x)
        view.as_strided((2, 3), view.stride()).fill_(-1)
        return x

    x = torch.arange(72.0).view(6, 12).clone()
    assert_same(written(x.to(device)), written(x))


@pytest.mark.parametrize(
    "mode", [contextlib.nullcontext, torch.inference_mode, torch.device("cpu")]
)
@pytest.mark.parametrize("name", ["columns", "transposed", "expanded"])
def test_the_layout_that_is_shown_is_followed(name, mode, device):
    def outcome(x):
        with mode() if callable(mode) else mode:
            view = VIEWS[name](x).detach()
            layout = view.stride(), view.stride(-1), view.stride(dim=0), view.storage_offset()
            corner = torch.as_strided(view, (1, 2), view.stride(), view.storage_offset() + 1)
            return layout, corner.neg_().tolist(), x.tolist()

    x = torch.arange(72.0).view(6, 12).clone()
    assert outcome(x.to(device)) == outcome(x)


def test_a_leaf_that_is_a_view_follows_the_strides_that_it_shows(device):
    def program(x):
        leaf = x.detach()[:, 1:].requires_grad_()
        return torch.autograd.grad(frames(leaf).square().sum(), leaf)

    x = torch.arange(72.0).view(6, 12).clone()
    assert_same(program(x.to(device)), program(x))


@pytest.mark.parametrize("use", [frames, frames_of_contiguous])
def test_with_contiguous_left_to_torch_xla(use, device):
    with torch_bridge.enabled(skip="contiguous"):
        got = with_gradient(lambda x: use(x.T), device)
    assert_same(got, with_gradient(lambda x: use(x.T), "cpu"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "transform", [torch.jit.script, lambda f: torch.compile(f, backend="openxla")]
)
def test_a_compiled_function_asks_for_strides(transform, device):
    x = torch.arange(72.0).view(6, 12).clone()
    assert_same(transform(frames)(x.to(device).T), frames(x.T))
