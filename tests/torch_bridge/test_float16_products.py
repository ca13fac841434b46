"""float16 sums of products, which the CPU keeps in float32 and rounds once."""

import pytest
import torch
import torch.nn.functional as F
from torch_xla.debug import metrics

PRODUCTS = {
    "mm": lambda a, b: a @ b,
    "bmm": lambda a, b: a.expand(2, -1, -1) @ b.expand(2, -1, -1),
    "addmm": lambda a, b: torch.addmm(b[0].detach(), a, b),
    "baddbmm": lambda a, b: torch.baddbmm(b[0].detach(), a[None], b[None]),
    "linear": lambda a, b: F.linear(a, b, b[0].detach()),
    "batched_linear": lambda a, b: F.linear(a[None], b),
    "conv1d": lambda a, b: F.conv1d(a[..., None], b[..., None], b[0].detach()),
    "grouped_conv2d": lambda a, b: F.conv2d(a.view(96, 24, 2, 2), b.view(192, 12, 2, 2), groups=2),
    "conv_transpose1d": lambda a, b: F.conv_transpose1d(a[..., None], b[..., None]),
}


def value_and_gradients(product, a, b):
    a, b = (x.detach().requires_grad_() for x in (a, b))
    result = product(a, b)
    gradients = torch.autograd.grad(result, (a, b), torch.full_like(result, 3))
    return [x.detach().cpu() for x in (result, *gradients)]


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.usefixtures("fixes")
def test_rounds_once_forward_and_backward(name, device):
    # Whole numbers, so that a float32 sum is exact in any order.
    a, b = torch.randint(64, (2, 96, 96), generator=torch.Generator().manual_seed(0)).half()
    b //= 4
    exact = value_and_gradients(PRODUCTS[name], a.double(), b.double())
    metrics.clear_counters()
    got = value_and_gradients(PRODUCTS[name], a.to(device), b.to(device))
    torch.testing.assert_close(got, [x.half() for x in exact], rtol=0, atol=0)
    assert [counter for counter in metrics.counter_names() if counter.startswith("aten::")] == []
