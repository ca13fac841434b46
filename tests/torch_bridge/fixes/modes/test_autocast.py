"""What the CPU's autocast runs, under torch_xla's."""

import pytest
import torch
import torch.nn.functional as F
import torch_xla
from torch.testing import assert_close

import torch_bridge
from torch_bridge._fixes.modes.autocast import IN_FLOAT32, IN_LOWER_PRECISION

WIDENED = torch.bfloat16, torch.float32
CALLS = {
    "attention": lambda wide, narrow: F.scaled_dot_product_attention(wide, wide, narrow),
    "masked": lambda wide, narrow: F.scaled_dot_product_attention(narrow, narrow, narrow, wide),
    "vecdot": torch.linalg.vecdot,
    "huber_loss": lambda wide, narrow: F.huber_loss(narrow, wide),
    "grid_sample": lambda wide, narrow: F.grid_sample(narrow, wide[..., :2], align_corners=True),
    "rfft": lambda wide, narrow: torch.view_as_real(torch.fft.rfft(narrow)) + wide.sum(),
    "quantile": lambda wide, narrow: narrow.quantile(0.3, -1) + wide.sum(),
    "float64": lambda wide, narrow: torch.linalg.vecdot(wide.double(), narrow.double()),
}


@pytest.fixture(scope="module", autouse=True)
def _fixes():
    with torch_bridge.enabled():
        yield


@pytest.mark.parametrize("name", CALLS)
def test_mixed_operands(name, device):
    data = torch.rand(2, 1, 2, 4, 4, generator=torch.Generator().manual_seed(0))
    results = []
    for place in (device, torch.device("cpu")):
        leaves = [x.to(place).requires_grad_() for x in (data[0], data[1].bfloat16())]
        with torch.autocast(place.type, torch.bfloat16):
            result = CALLS[name](*leaves)
        results.append([result, *torch.autograd.grad(result.sum(), leaves)])
        torch_xla.sync()
    assert_close(*results, check_device=False, rtol=1.6e-2, atol=1e-2)


# torch_xla's own casts, which the CPU does not make: the dtype given, and the one returned.
ITS_OWN = {
    "relu": (torch.relu, torch.float32, torch.bfloat16),
    "max_pool2d": (lambda x: F.max_pool2d(x, 1), torch.float32, torch.bfloat16),
    "batch_norm": (lambda x: F.batch_norm(x, None, None, training=True), *WIDENED),
    "softmax": (lambda x: x.softmax(0), *WIDENED),
    "log_softmax": (lambda x: x.log_softmax(0), *WIDENED),
    "pow": (lambda x: x**2, *WIDENED),
}


@pytest.mark.parametrize(("fn", "given", "returned"), ITS_OWN.values(), ids=ITS_OWN)
def test_casts_that_only_torch_xla_makes(fn, given, returned, device):
    x = torch.ones(2, 2, 2, dtype=given)
    with torch.autocast("cpu", torch.bfloat16), torch.autocast("xla", torch.bfloat16):
        assert (fn(x).dtype, fn(x.to(device)).dtype) == (given, returned)


def test_the_gradients_of_experts(device):
    data = torch.rand(3, 8, 8, generator=torch.Generator().manual_seed(0))
    results = []
    for place in (device, torch.device("cpu")):
        leaves = [x.to(place).requires_grad_() for x in (data[0], data[1:])]
        with torch.autocast(place.type, torch.bfloat16):
            result = torch._grouped_mm(*leaves, torch.tensor([3, 8], dtype=torch.int32).to(place))
        results.append([result, *torch.autograd.grad(result.square().sum(), leaves)])
    assert_close(*results, check_device=False)


def test_every_cast_of_the_cpu_is_made():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]

    def missing():
        return {n for n in names if has_kernel(n, "AutocastCPU") > has_kernel(n, "AutocastXLA")}

    assert missing() == {"aten::mkldnn_rnn_layer"}
    with torch_bridge.enabled(skip="autocast"):
        added = {op.name() for op in (*IN_LOWER_PRECISION, *IN_FLOAT32)}
        assert missing() == {"aten::mkldnn_rnn_layer", *added}
