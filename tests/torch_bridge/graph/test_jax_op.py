"""`jax_op`: a user's own JAX function on XLA tensors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch_xla
from torch.func import grad, hessian, jacfwd, jacrev, vmap

from counters import count
from reference import assert_same
from torch_bridge import jax_op, ops
from torch_bridge._runtime import xla

scaled_sine = jax_op(lambda x, scale: jnp.sin(x) * scale)


def test_stays_in_the_lazy_graph(device):
    x = torch.arange(3.0).to(device)
    torch_xla.sync()
    before = count("ExecuteTime"), count("TransferFromDeviceTime")
    result = scaled_sine(x + 1, 2.0) - 1
    assert (count("ExecuteTime"), count("TransferFromDeviceTime")) == before
    assert_same(result, torch.arange(1.0, 4.0).sin() * 2 - 1)


@pytest.mark.parametrize(("dtype", "value"), [(torch.int64, 2**62 + 1), (torch.float64, 1e300)])
def test_64_bits_are_exact(dtype, value, device):
    x = torch.tensor([value], dtype=dtype)
    assert torch.equal(jax_op(lambda x: x + x // x)(x.to(device)).cpu(), x + 1)
    assert not jax.config.jax_enable_x64


def test_nested_arguments_and_results(device):
    x = torch.arange(6.0).reshape(2, 3)
    op = jax_op(lambda pair, axis: {"sum": (pair[0] + pair[1]).sum(axis), "first": pair[0] > 1})
    result = op([x.to(device), torch.tensor(2.0)], axis=np.int64(1))
    assert_same([result["sum"], result["first"]], [(x + 2).sum(1), x > 1])


def test_a_float_that_the_function_branches_on_is_a_constant(device):
    op, x = jax_op(lambda x, sign: x if sign > 0 else -x), torch.ones(2).to(device)
    assert [op(x, sign).tolist() for sign in (1.0, -1.0)] == [[1, 1], [-1, -1]]


def test_first_and_second_derivatives(device):
    x = torch.tensor([0.5, -2.0], dtype=torch.float64)
    on_device = x.to(device).requires_grad_()
    (first,) = torch.autograd.grad(scaled_sine(on_device, 3.0).sum(), on_device, create_graph=True)
    assert_same([first, *torch.autograd.grad(first.sum(), on_device)], [3 * x.cos(), -3 * x.sin()])


@pytest.mark.parametrize(
    "transform",
    [jacrev, jacfwd, hessian, lambda fn: vmap(fn, 1), lambda fn: vmap(grad(lambda x: fn(x).sum()))],
    ids=["jacrev", "jacfwd", "hessian", "vmap", "per-sample gradients"],
)
def test_under_torch_func(transform, device):
    """The derivative in the exponent is NaN, and must stay out of the result."""
    op = jax_op(lambda x, exponent, scale: (jnp.argmax(x), x**exponent * scale, x.sum()))
    x, two = torch.tensor([[0.5, -2.0], [3.0, -1.0]]), torch.tensor(2.0).to(device)
    got = transform(lambda x: op(x, two, 3.0)[1])(x.to(device))
    assert_same(got, transform(lambda x: x**2 * 3)(x))


def test_complex_gradients_follow_torch(device):
    def gradient(fn, z):
        z = z.detach().requires_grad_()
        return torch.autograd.grad(fn(z), z, torch.tensor([1 - 2j]).to(z.device))

    z = torch.tensor([1 + 2j])
    assert_same(gradient(jax_op(jnp.exp), z.to(device)), gradient(torch.exp, z))


def test_compiles_whole_with_its_gradient(device):
    step = torch.compile(lambda x: scaled_sine(x, 2.0).sum(), backend="openxla", fullgraph=True)
    x = torch.arange(3.0)
    on_device = x.to(device).requires_grad_()
    step(on_device).backward()
    assert_same(on_device.grad, 2 * x.cos())


def test_complex128_is_refused_when_lowering_for_a_tpu(device, monkeypatch):
    monkeypatch.setattr(xla, "platform", lambda: "tpu")
    with pytest.raises(TypeError, match="complex128 on a TPU"):
        jax_op(jnp.negative)(torch.ones(2, dtype=torch.complex128).to(device))


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda x: jax_op(3), TypeError, "takes a JAX function"),
        (lambda x: ops.isnan(x.cpu()), RuntimeError, "got one on cpu. Move it"),
        (lambda x: ops.maximum(x, x.cpu()), RuntimeError, "got one on cpu. Move it"),
        (lambda x: ops.maximum(x, np.ones(2)), TypeError, "pass arrays as tensors"),
        (lambda x: ops.isnan(1.0), TypeError, "at least one tensor"),
        (lambda x: ops.triu(x), ValueError, "at least 2 dimensions"),
        (lambda x: ops.nan2num, AttributeError, "has no 'nan2num'"),
    ],
)
def test_refuses(call, error, cause, device):
    with pytest.raises(error, match=cause):
        call(torch.ones(2).to(device))
