"""`torch.inference_mode()` around tensors that were made outside it."""

import concurrent.futures

import pytest
import torch
from torch import nn

pytestmark = pytest.mark.usefixtures("fixes")


def has_python_view_kernel():
    return "Functionalize (inactive)" in torch._C._dispatch_dump("aten::t")


def test_a_cache_written_through_views_can_be_trained_on(device):
    def run(place):
        torch.manual_seed(0)
        layer, cache = nn.Linear(3, 3).to(place), torch.ones(2, 4, 3).to(place)
        keys = cache[0]

        @torch.inference_mode()
        def step(position):
            _, values = cache
            keys[position] = layer(keys[position - 1 : position])[0]
            values.narrow(0, position, 1).add_(layer.weight.data[0])
            layer.bias.mul_(0.5)
            return cache.transpose(0, 1)[position].clone()

        steps = [step(position) for position in (1, 2)]
        keys.add_(1)
        layer(cache).sum().backward()
        return [x.cpu() for x in (*steps, cache, layer.weight.grad, layer.bias.grad)]

    torch.testing.assert_close(run(device), run("cpu"))


def test_a_block_outlasts_that_of_another_thread(device):
    x = torch.ones(2, 3).to(device)
    transposed = torch.inference_mode()(x.t)
    with torch.inference_mode(), concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(transposed).result().shape == x.t().shape
        assert has_python_view_kernel()
    assert not has_python_view_kernel()


def test_the_mode_works_with_torch_compile(device):
    def inside(x):
        with torch.inference_mode():
            return x.t() + 1

    x = torch.ones(2, 3)
    torch.testing.assert_close(torch.compile(inside, backend="eager", fullgraph=True)(x), inside(x))
    layer = nn.Linear(3, 2)
    want = layer(x)
    compiled = torch.compile(layer.to(device), backend="openxla")
    with torch.inference_mode():
        torch.testing.assert_close(compiled(x.to(device)).cpu(), want)
