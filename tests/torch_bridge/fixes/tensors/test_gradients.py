"""`.grad` is no view of anything else, so that writes to it give the CPU's values."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from reference import assert_same

pytestmark = pytest.mark.usefixtures("fixes")

LOSSES = {
    "sum": lambda w: w.sum(),
    "rows": lambda w: w.sum(0).square().sum(),
    "reshaped": lambda w: w.view(-1).sum(),
    "reentrant": lambda w: checkpoint(lambda x: x * w.sum(), w[0] * 1, use_reentrant=True).sum(),
}


def weight(device):
    return torch.arange(6.0).view(2, 3).clone().to(device).requires_grad_()


@pytest.mark.parametrize("loss", LOSSES.values(), ids=list(LOSSES))
def test_writes_to_a_gradient(loss, device):
    def gradients(device):
        w = weight(device)
        loss(w).backward()
        w.grad[0].mul_(2)
        (w * w).sum().backward()
        return w.grad.clone(), w.grad.zero_()

    assert_same(gradients(device), gradients("cpu"))


def test_a_given_gradient_is_left_alone(device):
    def outcome(device):
        w, given = weight(device), torch.ones(3, 2).to(device)
        for _ in range(2):
            w.t().backward(given)
        return w.grad, given

    assert_same(outcome(device), outcome("cpu"))


def test_leaves_that_are_joined_have_gradients_apart(device):
    def gradients(device):
        first, second = weight(device), weight(device)
        (first + second).sum().cpu().backward()
        first.grad.neg_()
        return first.grad, second.grad

    assert_same(gradients(device), gradients("cpu"))


def test_a_hook_may_write_during_the_pass(device):
    def triple(w):
        w.grad.mul_(3)

    def gradient(device):
        w = weight(device)
        w.register_post_accumulate_grad_hook(triple)
        torch.autograd.backward(torch.autograd.graph.get_gradient_edge(w.sum()), w.new_ones(()))
        return w.grad

    assert_same(gradient(device), gradient("cpu"))


def test_a_backward_pass_inside_a_compiled_function(device):
    def step(w):
        w.sum().backward()

    w = weight(device)
    torch.compile(step, backend="openxla")(w)
    assert_same(w.grad.mul_(2), torch.full((2, 3), 2.0))


def test_a_hook_may_write_through_a_detached_view(device):
    def negate(w):
        w.grad.t().detach().neg_()

    def gradient(device):
        w = weight(device)
        w.register_post_accumulate_grad_hook(negate)
        w.sum().backward()
        return w.grad

    assert_same(gradient(device), gradient("cpu"))


def test_without_autograds_threads(device):
    w = weight(device)
    with torch.autograd.set_multithreading_enabled(False):
        w.sum().backward()
    assert_same(w.grad.mul_(2), torch.full((2, 3), 2.0))


@pytest.mark.parametrize("layer", [torch.mul, torch.nn.functional.linear])
def test_a_view_that_a_hook_gives(layer, device):
    def gradient(device):
        w = weight(device)
        w.register_hook(lambda gradient: gradient.mean().expand_as(gradient))
        layer(w.detach(), w).sum().backward()
        return w.grad.mul_(2)

    assert_same(gradient(device), gradient("cpu"))
