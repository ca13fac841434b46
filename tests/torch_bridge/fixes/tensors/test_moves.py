"""`.data =` and `type(name)` between the host and the device."""

import pytest
import torch
from torch import nn

pytestmark = pytest.mark.usefixtures("fixes")


def test_training_goes_on_across_moves_by_data(device):
    def train(places):
        weight, seen = nn.Parameter(torch.ones(3)), []
        weight.note = "kept"
        weight.register_hook(lambda grad: seen.append(grad.tolist()))
        optimizer = torch.optim.SGD([weight], lr=0.25)
        for place in places:
            weight.data = weight.data.to(place)
            if weight.grad is not None:
                weight.grad.data = weight.grad.data.to(place)
            assert weight.device == torch.device(place)
            loss = weight.square().sum()  # whose graph is still held at the next move
            loss.backward()
            optimizer.step()
        return type(weight), weight.note, weight.tolist(), seen

    assert train([device, "cpu", device]) == train(["cpu"] * 3)


def test_the_data_is_shared(device):
    x, source = torch.ones(2), torch.zeros(3, dtype=torch.int32).to(device)
    x.data = source
    x.add_(1)
    assert source.tolist() == [1, 1, 1]


def test_no_gradient_is_lost_in_silence(device):
    weight = nn.Parameter(torch.ones(3))
    loss = weight.sum()
    weight.data = weight.data.to(device)
    with pytest.raises(RuntimeError, match="before the forward pass"):
        loss.backward()


def test_what_torch_itself_still_holds_is_refused(device):
    weight = nn.Parameter(torch.ones(3))
    loss = weight.square().sum()
    with pytest.raises(RuntimeError, match="incompatible"):
        weight.data = weight.data.to(device)
    loss.backward()
    with pytest.raises(RuntimeError, match="incompatible"):
        weight.grad.data = weight.grad.data.to(device)


@pytest.mark.parametrize(
    "name",
    [
        "bool",
        "uint8",
        "int8",
        "int16",
        "int32",
        "int64",
        "float16",
        "bfloat16",
        "float32",
        "float64",
        "complex64",
        "complex128",
        "float8_e5m2",
    ],
)
def test_a_type_by_its_name(name, device):
    like = torch.empty(1, dtype=getattr(torch, name), device=device)
    for x in torch.ones(2), torch.ones(2).to(device):
        result = x.type(like.type(), non_blocking=True)
        assert (result.dtype, result.device) == (like.dtype, device)
    assert like.type(dtype=like.type()) is like


def test_an_unknown_name_is_refused():
    with pytest.raises(ValueError, match="invalid type"):
        torch.ones(1).type("torch.xla.LoadTensor")


class Tagged(torch.Tensor):
    pass


def test_compiled_code_is_still_one_graph(device):
    def cast(x, y):
        return y.type(x.type()) * x + y.type(torch.float32).data

    for place, kind in ("cpu", torch.Tensor), ("cpu", Tagged), (device, torch.Tensor):
        x, y = (t.to(place).as_subclass(kind) for t in (torch.ones(2), torch.arange(2)))
        assert torch.compile(cast, backend="eager", fullgraph=True)(x, y).tolist() == [0, 2]
