"""`torch.inference_mode()` around tensors that were made outside it."""

import concurrent.futures
import warnings

import pytest
import torch
from torch import nn

import torch_bridge

pytestmark = pytest.mark.usefixtures("fixes")


def has_python_view_kernel():
    return "Functionalize (inactive)" in torch._C._dispatch_dump("aten::t")


def take_views(x, count):
    for _ in range(count):
        x.t()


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
        pool.submit(take_views, x, 300).result()
        assert x.t().shape == (3, 2)


def test_blocks_share_their_kernels_and_training_sheds_them(device, monkeypatch):
    x = torch.ones(2, 3).to(device)
    transposed = torch.inference_mode()(x.t)
    transposed()
    with monkeypatch.context() as patch:
        patch.delattr(torch.library.Library, "impl")
        for _ in range(3):
            take_views(x, 100)
            transposed()
    assert has_python_view_kernel()
    take_views(x, 201)
    assert not has_python_view_kernel()
    assert transposed().shape == (3, 2)


def test_an_alias_is_of_its_bases_kind_and_can_change_class(device):
    class Tagged(torch.Tensor):
        pass

    def run(place):
        ordinary = torch.ones(2, 3).to(place)
        with torch.inference_mode():
            ordinary.add_(1)
            made_inside = ordinary * 2
            aliases = [x[...] for x in (ordinary, made_inside)]
            aliases += [x.as_subclass(Tagged) for x in (ordinary, made_inside)]
            aliases[0].mul_(3)
        aliases.append(Tagged(ordinary))
        return [(type(x), x.is_inference(), x.tolist()) for x in aliases]

    assert run(device) == run("cpu")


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


def test_a_block_keeps_the_record_of_warnings(device):
    with warnings.catch_warnings(record=True, action="default") as shown:
        for _ in range(2):
            warnings.warn("once", stacklevel=1)
            with torch_bridge.enabled(only=[]), torch_bridge.enabled(), torch.inference_mode():
                torch.ones(2, device=device).view(2, 1)
    assert [str(warning.message) for warning in shown] == ["once"]
