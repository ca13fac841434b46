"""Functions of several arrays that JAX programs call, beside eager CPU PyTorch."""

import functools
import math

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F

import xla_ops
from reference import assert_same, to_jax

pytestmark = pytest.mark.usefixtures("x64")
LABELS = torch.tensor([[1, -100], [0, 2], [-100, -100]])
MASK = torch.tensor([[True, False, True], [False] * 3, [True] * 3])


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def assert_alike(ours, theirs, x, *others, **options):
    """The results, and the gradients in the first argument."""

    @jax.jit
    def run(x, *others):
        result, pullback = jax.vjp(lambda x: ours(x, *others, **options), x)
        return result, pullback(jnp.ones_like(result))

    got = run(*map(to_jax, (x, *others)))
    want = theirs(x := x.clone().requires_grad_(), *others, **options)
    assert_same(got, (want, torch.autograd.grad(want, x, torch.ones_like(want))))


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("target", [LABELS, LABELS[2:].expand(3, 2), noise(3, 4, 2).softmax(1)])
def test_cross_entropy(target, smoothing, reduction):
    options = {"label_smoothing": smoothing, "reduction": reduction}
    ours, theirs = xla_ops.cross_entropy, F.cross_entropy
    x, weight = noise(3, 4, 2), noise(4).abs()
    if (target == -100).all():  # the mean is 0 / 0, and has no gradient to agree on
        assert_same(ours(*map(to_jax, (x, target)), **options), theirs(x, target, **options))
    else:
        assert_alike(ours, theirs, x, target, weight, **options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_rms_norm(dtype):
    x = torch.cat([noise(2, 3) * 600, noise(1, 3) * 1e-2]).to(dtype)
    weight = noise(3).to(dtype)
    got = xla_ops.rms_norm(to_jax(x), 3, to_jax(weight))
    assert_same(got, F.rms_norm(x, [3], weight))


@pytest.mark.parametrize(
    ("masks", "options"),
    [([MASK], {}), ([torch.where(MASK, noise(3, 3), -math.inf)], {}), ([], {"is_causal": True})],
)
def test_attention(masks, options):
    theirs = functools.partial(F.scaled_dot_product_attention, enable_gqa=True)
    operands = noise(1, 4, 3, 5), noise(1, 2, 3, 5), noise(1, 2, 3, 2)
    assert_alike(xla_ops.scaled_dot_product_attention, theirs, *operands, *masks, **options)


@pytest.mark.parametrize("zero_infinity", [False, True])
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_ctc_loss(reduction, zero_infinity):
    targets = torch.tensor([[1, 1, 2], [2, 2, 2], [3, 0, 0]])
    lengths = torch.tensor([5, 4, 2]), torch.tensor([3, 3, 1])
    options = {"reduction": reduction, "zero_infinity": zero_infinity}
    log_probs = noise(5, 3, 4).log_softmax(2)
    assert_alike(xla_ops.ctc_loss, F.ctc_loss, log_probs, targets, *lengths, **options)


@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_grid_sample_and_its_gradient_in_the_grid(mode, padding_mode):
    def swapped(fn):
        return lambda grid, x, **options: fn(x, grid, **options)

    options = {"mode": mode, "padding_mode": padding_mode, "align_corners": mode == "bicubic"}
    ours, theirs = swapped(xla_ops.grid_sample), swapped(F.grid_sample)
    assert_alike(ours, theirs, noise(2, 3, 3, 2) * 2, noise(2, 2, 3, 4), **options)


def test_resize_cubic():
    ours = functools.partial(xla_ops.resize_cubic, size=(7, 3))
    theirs = functools.partial(F.interpolate, size=(7, 3), mode="bicubic")
    assert_alike(ours, theirs, noise(1, 2, 4, 5))


X = jnp.ones((2, 1, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: xla_ops.grid_sample(X, X), "a coordinate for each"),
        (lambda: xla_ops.grid_sample(X, X, mode="cubic"), "got 'cubic'"),
        (lambda: xla_ops.ctc_loss(X, [[1]], [2, 2], [1]), "for 1 rows"),
        (lambda: xla_ops.ctc_loss(X, [[1]], [2], [1], blank=3), "a blank among"),
        (lambda: xla_ops.cross_entropy(X, X, label_smoothing=2), "from 0 to 1"),
        (lambda: xla_ops.rms_norm(X, 2), r"ends in \(2,\)"),
        (lambda: xla_ops.scaled_dot_product_attention(X, X.mT, X), "features of the query"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
