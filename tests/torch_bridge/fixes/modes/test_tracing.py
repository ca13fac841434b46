import pytest
import torch
from torch import nn

pytestmark = pytest.mark.usefixtures("fixes")


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv2d(2, 4, 2, groups=2, bias=False),
        lambda: nn.Conv2d(2, 2, 3, padding="same"),
        lambda: nn.Sequential(nn.Flatten(2), nn.ConvTranspose1d(2, 2, 2, stride=2), nn.ReLU()),
    ],
)
def test_a_traced_convolution_follows_its_input(make, device):
    def run(place):
        torch.manual_seed(0)
        layer, (first, second) = make().to(place), torch.randn(2, 1, 2, 3, 3)
        result = torch.jit.trace(layer, first.to(place))(second.to(place))
        gradients = torch.autograd.grad(result.square().sum(), list(layer.parameters()))
        return [x.cpu() for x in (result, *gradients)]

    torch.testing.assert_close(run(device), run("cpu"))
