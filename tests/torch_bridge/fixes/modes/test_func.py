"""Gradients under torch.func and torch.compile, of second order, and of complex numbers."""

import pytest
import torch
import torch.nn.functional as F
from torch import linalg
from torch.func import hessian, jacfwd, jacrev, vmap

from torch_bridge._runtime import xla

pytestmark = [pytest.mark.usefixtures("fixes"), pytest.mark.filterwarnings("ignore::UserWarning")]


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))


def assert_as_on_cpu(fn, *inputs):
    got = fn(*(x.to(xla.device()) for x in inputs))
    torch.testing.assert_close(got, fn(*inputs), check_device=False, rtol=1e-4, atol=1e-4)


def with_gradients(fn, order=1):
    def function(*inputs):
        inputs = [x.detach().requires_grad_() for x in inputs]
        results = [fn(*inputs)]
        for more in reversed(range(order)):
            loss = sum(((result + 1).abs() ** 2).sum() for result in results)
            results += torch.autograd.grad(loss, inputs, create_graph=bool(more))
        return results

    return function


def cases(**functions):
    return pytest.mark.parametrize("fn", functions.values(), ids=list(functions))


@cases(
    cross=lambda x: torch.cross(x, x.flip(0), dim=1),
    kl_div=lambda x: F.kl_div(x, x.abs(), reduction="sum"),
    logdet=lambda x: (x @ x.T).logdet(),
    inverse=torch.inverse,
    qr=lambda x: torch.qr(x).R,
    svd=lambda x: x.svd().S,
    selu_=lambda x: F.selu_(x * 2),
    gelu=F.gelu,
    hardshrink=F.hardshrink,
    leaky_relu=F.leaky_relu,
    prelu=lambda x: F.prelu(x, x[0]),
    combinations=lambda x: torch.combinations(x[0], 1),
)
def test_jacrev(fn):
    assert_as_on_cpu(jacrev(fn), noise(3, 3))


@cases(
    quantile=lambda x: x.quantile(0.3, 1),
    circular=lambda x: F.pad(x, (1, 2), "circular"),
    einsum=lambda x: torch.einsum("ij,kj->ik", x, x),
)
def test_jacfwd(fn):
    assert_as_on_cpu(jacfwd(fn), noise(2, 3))


def test_compiled_gradients():
    def fn(x):
        return x.diag() + x.T.slogdet()[1] + x.T.det() + linalg.solve(x.T, x[0])

    def compiled(x):
        return torch.compile(fn, backend="openxla")(x) if x.is_xla else fn(x)

    assert_as_on_cpu(with_gradients(compiled), noise(3, 3))


def test_compiled_writes_to_two_views():
    def store(keys, values):
        keys.add_(1)
        values.mul_(keys)

    def fn(x):
        cache = x.clone()
        (torch.compile(store, backend="openxla") if x.is_xla else store)(*cache)
        return cache

    assert_as_on_cpu(fn, noise(2, 3))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij, jk", [(2, 3), (3, 4)]),
        ("...ij,jk->...ik", [(2, 1, 2, 3), (3, 4)]),
        ("ij->ji", [(2, 3)]),
        ("ii->i", [(3, 3)]),
        ("ij,jk->ik", [(2, 1), (3, 4)]),
    ],
)
def test_einsum_to_second_order(equation, shapes):
    fn = with_gradients(lambda *operands: torch.einsum(equation, *operands), order=2)
    assert_as_on_cpu(fn, *(noise(*shape) for shape in shapes))


def test_einsum_stays_one_node_each_way(device):
    x, w = noise(2, 3, 4).to(device), noise(4, 5).to(device).requires_grad_()
    result = torch.einsum("bti,io->bto", x, w)
    text = xla.graph_text([result, *torch.autograd.grad(result, w, result)])
    assert text.count("aten::einsum") == 2
    assert "aten::view" not in text


def test_einsum_under_nested_transforms():
    assert_as_on_cpu(vmap(hessian(lambda x: torch.einsum("i,i->", x, x * x))), noise(2, 3))


@cases(
    div=lambda z: z / z.flip(0),
    mean=lambda z: z.mean(0),
    pad=lambda z: F.pad(z, (1, -1, 0, 2)),
    sigmoid=torch.sigmoid,
    tanh=torch.tanh,
    einsum=lambda z: torch.einsum("ij,jk->ik", z, z),
    inv=linalg.inv,
    logdet=torch.logdet,
    nuclear_norm=lambda z: linalg.norm(z, "nuc"),
)
def test_complex(fn):
    assert_as_on_cpu(with_gradients(fn), noise(3, 3, dtype=torch.complex64))


def test_spectrogram_and_back():
    def fn(x):
        window = torch.hann_window(8, device=x.device)
        z = torch.stft(x, 8, 4, window=window, return_complex=True)
        return torch.istft(torch.polar(z.abs().sqrt(), z.angle()), 8, 4, window=window)

    assert_as_on_cpu(with_gradients(fn), noise(2, 16))


def test_slogdet_and_its_gradient():
    fn = with_gradients(lambda a: torch.stack(linalg.slogdet(a)))
    assert_as_on_cpu(fn, noise(6, 5, 5))


def test_singular_matrices():
    matrices = torch.tensor([[[0.0, 1], [1, 0]], [[1, 2], [2, 4]], [[0, 1], [0, 2]]])
    assert_as_on_cpu(lambda a: (*linalg.slogdet(a), linalg.inv_ex(a).info), matrices)


@cases(
    polygamma_=lambda x: (y := x * 2, y[1:].polygamma_(1))[0],
    zeta=lambda x: torch.special.zeta(2, x[0]),
)
def test_special_functions(fn):
    assert_as_on_cpu(fn, noise(3, dtype=torch.float64).abs())
