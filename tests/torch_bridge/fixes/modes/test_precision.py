"""`set_mat_mul_precision`. The CPU plugin ignores it, so the tests read the HLO."""

import re

import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
import torch_xla

import torch_bridge
from reference import assert_same
from torch_bridge._runtime import xla

pytestmark = pytest.mark.usefixtures("fixes")
matmul = torch_bridge.jax_op(jnp.matmul)
PRODUCTS = {
    "einsum": lambda x, w: torch.einsum(
        "bchw,ocij->bohi", x[..., :3], w[:, :, :, :3] + x[0, 0, 0, 0]
    ),
    "einsum of two": lambda x, w: torch.einsum("bchw,bchv->bwv", x, x * w[0, 0, 0, 0]),
    "convolution": lambda x, w: F.conv2d(x, w[:, :2], w[:, 0, 0, 0], 2, 1, (1, 2), groups=2),
    "transposed": lambda x, w: F.conv_transpose2d(x, w, None, (1, 2), 1, 1, 2, 2),
    "one axis": lambda x, w: F.conv1d(x[:, :, 0], w[:, :, 0]),
    "jax_op": lambda x, w: (matmul if x.is_xla else torch.matmul)(x[..., :3], w[0]),
}


def with_gradients(product, device):
    generator = torch.Generator().manual_seed(0)
    shapes = (2, 4, 6, 6), (4, 4, 3, 3)
    inputs = [torch.randn(s, generator=generator).to(device).requires_grad_() for s in shapes]
    result = product(*inputs)
    return [result, *torch.autograd.grad(result, inputs, result.detach().tanh())]


def precisions(results):
    hlo = torch_xla._XLAC._get_xla_tensors_hlo(results)
    products = re.findall(r" (?:dot|convolution)\(.*", hlo)
    return {"operand_precision={highest,highest}" in line for line in products}


@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
def test_reaches_every_product_of_a_call_seen_before(product, device):
    assert precisions(with_gradients(product, device)) == {False}
    with xla.matmul_precision_set_to("highest"):
        results = with_gradients(product, device)
        assert precisions(results) == {True}
        assert_same(results, with_gradients(product, "cpu"))


def test_a_read_back_compiles_again(device):
    x = torch.ones(3, 97).to(device)
    (x @ x.T).cpu()
    before = xla.compile_count()
    with xla.matmul_precision_set_to("high"):
        (x @ x.T).cpu()
    assert xla.compile_count() == before + 1
