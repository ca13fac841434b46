"""Matrix products and convolutions."""

import pytest
import torch
import torch.nn.functional as F
from torch_xla.debug import metrics

from counters import ops_run_on_host

PRODUCTS = {
    "mm": lambda a, b: a @ b,
    "bmm": lambda a, b: a.expand(2, -1, -1) @ b.expand(2, -1, -1),
    "addmm": lambda a, b: torch.addmm(b[0].detach(), a, b),
    "baddbmm": lambda a, b: torch.baddbmm(b[0].detach(), a[None], b[None]),
    "linear": lambda a, b: F.linear(a, b, b[0].detach()),
    "batched_linear": lambda a, b: F.linear(a[None], b),
    "conv1d": lambda a, b: F.conv1d(a[..., None], b[..., None], b[0].detach()),
    "grouped_conv2d": lambda a, b: F.conv2d(a.view(-1, 64, 2, 2), b.view(-1, 32, 2, 2), groups=2),
    "conv_transpose1d": lambda a, b: F.conv_transpose1d(a[..., None], b[..., None]),
}


def value_and_gradients(product, a, b):
    a, b = (x.detach().requires_grad_() for x in (a, b))
    result = product(a, b)
    gradients = torch.autograd.grad(result, (a, b), torch.full_like(result, 3))
    return [x.detach().cpu() for x in (result, *gradients)]


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.usefixtures("fixes")
def test_float16_rounds_once_forward_and_backward(name, device):
    # Whole numbers, so that a float32 sum is exact in any order. The plugin widens small products.
    a, b = torch.randint(16, (2, 256, 256), generator=torch.Generator().manual_seed(0)).half()
    exact = value_and_gradients(PRODUCTS[name], a.double(), b.double())
    metrics.clear_counters()
    got = value_and_gradients(PRODUCTS[name], a.to(device), b.to(device))
    torch.testing.assert_close(got, [x.half() for x in exact], rtol=0, atol=0)
    assert ops_run_on_host() == []


@pytest.mark.parametrize("name", ["conv", "conv_transpose"])
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("edge", [torch.nan, torch.inf])
@pytest.mark.usefixtures("fixes")
def test_depthwise_float64_keeps_channels_apart(name, rank, edge, device):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(2, 3, *[4] * rank, dtype=torch.float64, generator=generator)
    filters = (6, 1) if name == "conv" else (3, 2)
    weight = torch.randn(*filters, *[2] * rank, dtype=torch.float64, generator=generator)
    x.view(-1)[5] = edge
    convolve = getattr(F, f"{name}{rank}d")
    got = convolve(x.to(device), weight.to(device), groups=3).cpu()
    torch.testing.assert_close(got, convolve(x, weight, groups=3), equal_nan=True)


@pytest.mark.parametrize("pad", [0, 2])
@pytest.mark.usefixtures("fixes")
def test_conv_tbc_and_its_gradients(pad, device):
    def convolve(x, weight):
        return F.conv_tbc(x, weight, x[0, 0] * 2, pad)

    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(shape, generator=generator) for shape in [(7, 2, 4), (3, 4, 4)])
    got = value_and_gradients(convolve, x.to(device), weight.to(device))
    torch.testing.assert_close(got, value_and_gradients(convolve, x, weight))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_number_times_a_tensor(dtype, device, fixes):
    x = torch.tensor([1.5, -2], dtype=dtype)
    assert torch.equal(torch.mul(2.5, x.to(device)).cpu(), torch.mul(2.5, x))
