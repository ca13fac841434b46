"""`torch.utils.checkpoint` on the device."""

import re

import pytest
import torch
import torch.nn.functional as F
import torch_xla
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.usefixtures("fixes")
both_kinds = pytest.mark.parametrize("reentrant", [False, True])


def leaves(place):
    source = torch.Generator().manual_seed(0)
    return [torch.randn(8, 8, generator=source).to(place).requires_grad_() for _ in range(2)]


@both_kinds
def test_nested_segments_give_the_cpus_gradients(device, reentrant):
    def gradients(place):
        x, w = leaves(place)

        def outer(v, scale):
            return checkpoint(lambda u: (u @ w).sin(), v * scale, use_reentrant=reentrant), v.cos()

        sum(checkpoint(outer, x, 0.5, use_reentrant=reentrant)).sum().backward()
        return x.grad.cpu(), w.grad.cpu()

    torch.testing.assert_close(gradients(device), gradients("cpu"))


@both_kinds
def test_dropout_and_autocast_are_replayed(device, reentrant):
    def step(call):
        torch.manual_seed(1)
        x, w = leaves(device)
        with torch.autocast("xla", torch.bfloat16):
            y = call(lambda v: F.dropout(v @ w, 0.5), F.dropout(x, 0.1))
        between = torch.rand(4, device=device)
        y.sum().backward()
        return [t.cpu() for t in (y, x.grad, w.grad, between, torch.rand(4, device=device))]

    plain = step(lambda fn, x: fn(x))
    torch.testing.assert_close(
        step(lambda fn, x: checkpoint(fn, x, use_reentrant=reentrant)), plain
    )


def test_dropout_is_replayed_for_a_function_without_arguments(device):
    x = torch.ones(64, device=device, requires_grad=True)
    y = checkpoint(lambda: F.dropout(x), use_reentrant=False)
    torch_xla.sync()
    y.sum().backward()
    assert torch.equal(x.grad.cpu(), y.cpu())


@both_kinds
def test_the_second_run_waits_for_the_cotangent(device, reentrant):
    x, _ = leaves(device)
    checkpoint(torch.tanh, x, use_reentrant=reentrant).sin().sum().backward()
    text = torch_xla._XLAC._get_xla_tensors_text([x.grad])
    nodes = dict(re.findall(r"(%\d+) = (.*)", text))

    def sources(name):
        operands = re.findall(r"%\d+", nodes[name])
        return "".join([nodes[name], *map(sources, operands)])

    first, second = sorted((sources(n) for n in nodes if "aten::tanh(" in nodes[n]), key=len)
    assert "optimization_barrier" not in first
    assert "optimization_barrier" in second
    assert "cos" in second  # the derivative of what follows the segment


def test_a_checkpoint_compiles(device):
    def loss(x, w):
        return checkpoint(lambda v: (v @ w).sin(), x, use_reentrant=False).sum()

    want = torch.autograd.grad(loss(*(on_cpu := leaves("cpu"))), on_cpu)
    inputs = leaves(device)
    got = torch.autograd.grad(torch.compile(loss, backend="openxla")(*inputs), inputs)
    torch.testing.assert_close([g.cpu() for g in got], list(want))
