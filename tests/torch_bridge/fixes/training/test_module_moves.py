"""Moving a module to the device and back keeps what moving it within the CPU keeps."""

import pytest
import torch
from torch import nn

import torch_bridge

pytestmark = pytest.mark.usefixtures("fixes")


def tied():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3, bias=False))
    net[1].weight = net[0].weight
    count = torch.zeros(())
    for layer in net:
        layer.register_buffer("count", count)
    return net


def loss_of(net):
    return net(torch.tensor([0, 2]).to(net[0].weight.device)).square().sum()


@pytest.mark.parametrize("in_parts", [False, True])
def test_a_model_set_up_before_the_move_trains_as_on_the_cpu(device, in_parts):
    def train(place):
        net, seen = tied(), []
        weight = net[0].weight
        weight.label = "shared"
        weight.register_hook(lambda grad: grad * 2)
        weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.label))
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        earlier = loss_of(net)
        earlier.backward(retain_graph=True)
        for part in net if in_parts else [net]:
            part.to(place)
        assert weight.device == weight.grad.device == net[1].count.device == place
        loss_of(net).backward()
        optimizer.step()
        net[0].count += 1
        net.double().cpu()
        assert net[0].weight is net[1].weight is weight
        assert seen == ["shared"] * 2
        return weight, weight.grad, net[1].count

    torch.testing.assert_close(train(device), train(torch.device("cpu")), rtol=1e-5, atol=1e-5)


def test_a_buffer_written_between_two_moves_keeps_the_write(device):
    net = tied()
    net[0].to(device)
    net[1].count += 5
    assert net[1].to(device).count.item() == 5


def test_unusual_modules_move(device):
    x = torch.ones(2, 1, 3)
    lstm = nn.LSTM(3, 2)
    want = lstm(x)[0]
    torch.testing.assert_close(lstm.to(device)(x.to(device))[0].cpu(), want)
    lazy = nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(4)).to(device)
    assert lazy(x.to(device)).shape == (2, 1, 4)
    assert nn.Linear(2, 2, device="meta").to_empty(device=device).weight.device == device
    net = tied()
    with torch.inference_mode():
        torch.testing.assert_close(loss_of(net.to(device)).cpu(), loss_of(tied()))


@pytest.mark.parametrize("is_traced", [False, True])
def test_a_torchscript_module_moves(device, is_traced):
    net, x = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).eval(), torch.ones(2, 3)
    want = net(x)
    net = (torch.jit.trace(net, x) if is_traced else torch.jit.script(net)).to(device)
    torch.testing.assert_close(net(x.to(device)).cpu(), want)
    torch.testing.assert_close(net.cpu()(x), want)


def test_weights_stay_tied_while_autocast_caches_them(device):
    net = tied()
    with torch.autocast("cpu"):
        loss_of(net)
        net.to(device)
    assert net[0].weight is net[1].weight
    assert net[0].weight.device == device


def test_disable_puts_torch_back():
    def hooks():
        mode = torch.inference_mode
        return nn.Module._apply, mode.__enter__, torch.Generator, torch.random.fork_rng

    torch_bridge.disable()
    assert all("torch_bridge" not in hook.__module__ for hook in hooks())
    assert not hasattr(nn.Module._apply, "__wrapped__")
