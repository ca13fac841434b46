"""An op that is traced as one node does all that its parts do."""

import pytest
import torch
import torch.nn.functional as F
import torch_xla
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torch_bridge
from counters import count
from reference import assert_same, cotangent_for
from torch_bridge._graph import recordings
from torch_bridge._runtime import xla

pytestmark = pytest.mark.usefixtures("fixes")

attend = F.scaled_dot_product_attention
FIXES = ["linear", "attention", "cross_entropy"]
BLIND = torch.tensor([[True, False, True], [False] * 3, [True] * 3])
# Each takes two tensors of shape (2, 3, 4).
CALLS = {
    "linear": lambda x, y: F.linear(x, y[0], y[1, :, 0]),
    "linear of itself": lambda x, y: F.linear(x[0] * y[0], x[0]),
    "causal": lambda x, y: attend(x, y, y, is_causal=True),
    "masked": lambda x, y: attend(x, y, x, BLIND.to(x.device), scale=0.3),
    "biased": lambda x, y: attend(x, x, x, y[..., :3]),
    "grouped": lambda x, y: attend(x[None], y[None, :1], y[None, 1:], enable_gqa=True),
    "labels": lambda x, y: F.cross_entropy(x[0] + y[0], labels(x, 1, -100, 3)),
    "weighted": lambda x, y: F.cross_entropy(
        x[0] * y[0], labels(x, 1, 0, 3), y[1, 0].detach().abs(), reduction="none"
    ),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=list(CALLS))
each_op = pytest.mark.parametrize("call", [CALLS[name] for name in ("linear", "causal", "labels")])


def labels(x, *values):
    return torch.tensor(values).to(x.device)


def operands(device, dtype=torch.float32):
    both = torch.randn(2, 2, 3, 4, generator=torch.Generator().manual_seed(0))
    return [x.to(device, dtype, copy=True).requires_grad_() for x in both]


def gradients(result, inputs, **options):
    return torch.autograd.grad(result, inputs, cotangent_for(result).to(result.device), **options)


def with_gradients(call, device, dtype=torch.float32):
    inputs = operands(device, dtype)
    result = call(*inputs)
    return result, *gradients(result, inputs)


@each_call
def test_it_is_one_node_with_the_cpus_results(call, device):
    results = with_gradients(call, device)
    text = xla.graph_text(list(results))
    assert "_backward(" in text
    assert not any(part in text for part in ("aten::mm", "aten::matmul", "softmax", "nll_loss"))
    assert_same(results, with_gradients(call, "cpu"))


@each_op
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_it_rounds_as_the_parts_do(call, dtype, device):
    def run():
        return [x.tolist() for x in xla.to_host(list(with_gradients(call, device, dtype)))]

    with torch_bridge.enabled(skip=FIXES):
        by_parts = run()
    assert run() == by_parts


@pytest.mark.parametrize("name", ["linear", "linear of itself", "biased", "labels"])
def test_second_derivatives(name, device):
    def curvature(device):
        inputs = operands(device, torch.float64)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            first = gradients(CALLS[name](*inputs).square(), inputs, create_graph=True)
        return gradients(first[0] * first[1], inputs)

    assert_same(curvature(device), curvature("cpu"))


def batched_backward(call, x, y):
    result = call(x, y)
    rows = torch.stack([torch.ones_like(result), result.detach()])
    return torch.vmap(lambda row: torch.autograd.grad(result, x, row)[0])(rows)


def forward_mode(call, x, y):
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x.detach(), y.detach())
        return torch.autograd.forward_ad.unpack_dual(call(dual, y.detach())).tangent


def checkpointed_under_a_mode(call, x, y):
    with FlopCounterMode(display=False):
        result = checkpoint(call, x, y, use_reentrant=False)
    return gradients(result, x)


def with_anomalies_sought(call, x, y):
    with torch.autograd.set_detect_anomaly(True):
        return gradients(call(x[:, :, :4] * 2, y.detach()), x)


def across_a_sync(call, x, y):
    result = call(x, y)
    torch_xla.sync()
    return gradients(result, x, retain_graph=True), gradients(result, y)


def recomputed_in_the_backward_pass(call, x, y):
    x64, y64 = x.double(), y.double()  # a signature that is first met there
    checkpoint(call, x64, y64, use_reentrant=True).sum().backward()
    return x.grad, y.grad


def transformed(call, x, y):
    return torch.func.grad(lambda x: call(x, y.detach()).square().sum())(x.detach())


@each_op
@pytest.mark.parametrize(
    "use",
    [
        batched_backward,
        forward_mode,
        checkpointed_under_a_mode,
        with_anomalies_sought,
        across_a_sync,
        recomputed_in_the_backward_pass,
        transformed,
    ],
)
def test_other_ways_to_differentiate(use, call, device):
    with_gradients(call, device)  # so that there is a recording to misuse
    assert_same(use(call, *operands(device)), use(call, *operands("cpu")))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, frozen: F.linear(x, frozen[0]),
        lambda x, frozen: attend(x, x, frozen),
        lambda x, frozen: F.cross_entropy(x, labels(x, *[[0, 1, 2, 1]] * 2)),
    ],
)
def test_an_input_that_the_parts_do_not_save_may_be_written_to(call, device):
    def gradient(device):
        leaf, frozen = operands(device)
        x = leaf * 2
        result = call(x, frozen.detach())
        x.add_(1)
        return gradients(result, leaf)

    assert_same(gradient(device), gradient("cpu"))


def test_a_write_to_a_saved_input_is_refused(device):
    x, y = operands(device)
    hidden = x * 2
    result = F.linear(hidden, y[0])
    hidden.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_mode_that_starts_with_the_backward_pass_sees_its_products(device):
    def flops(device):
        x, y = operands(device)
        loss = F.linear(x, y[0]).sum()
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        return counter.get_total_flops()

    assert flops(device) >= flops("cpu") > 0


def test_a_new_scale_compiles_nothing(device):
    x = operands(device)[0].detach()
    attend(x, x, x, scale=0.3).cpu()
    before = count("CompileTime")
    assert_same(attend(x, x, x, scale=0.7), attend(*[x.cpu()] * 3, scale=0.7))
    assert count("CompileTime") == before


def test_a_recording_follows_the_fixes_and_the_precision(device):
    x = torch.ones(2, 2).half().to(device)
    assert "xf32>" in xla.stablehlo_text([F.linear(x, x)])
    with torch_bridge.enabled(skip=["matmul"]):
        assert "xf32>" not in xla.stablehlo_text([F.linear(x, x)])
    for precision in "default", "highest":
        with xla.matmul_precision_set_to(precision):
            text = xla.stablehlo_text([F.linear(x.float(), x.float())])
        assert ("HIGHEST" in text) == (precision == "highest")


def test_the_casts_of_autocast_are_not_recorded(device):
    x = torch.ones(1, 5, 2).to(device)
    with torch_bridge.enabled(skip=["autocast"]):
        with torch.autocast("xla"):
            attend(x, x, x)
        assert "bf16" not in xla.stablehlo_text([attend(x, x, x)])


def test_a_traced_layer_takes_new_inputs(device):
    x, y = operands(device)
    layer = torch.nn.Linear(4, 2).to(device)
    assert_same(torch.jit.trace(layer, x, check_trace=False)(y), layer(y))


@pytest.mark.parametrize("bad", [F.linear, lambda x, y: attend(x, y, y)])
def test_bad_shapes_raise_and_leave_nothing_to_sync(bad, device):
    x = torch.ones(3, 5).to(device)
    with pytest.raises(RuntimeError, match=r"cannot be multiplied|Expected size"):
        bad(x, x.t())
    torch_xla.sync()
    assert x.sum().item() == 15


def test_an_interrupted_recording_leaves_nothing_to_sync(device):
    def interrupted(x):
        _pending = x + 1
        raise KeyboardInterrupt

    x = torch.ones(3).to(device)
    with pytest.raises(KeyboardInterrupt) as _held:
        recordings.record("interrupted", interrupted, [x])
    torch_xla.sync()
    assert x.sum().item() == 3


def test_the_gradient_of_attention_shares_the_forward_pass(run_python, tmp_path):
    program = """
        import torch, torch_xla, torch_bridge
        torch_bridge.enable()
        x = torch.randn(3, 2, 8, 4).to("xla").requires_grad_()
        result = torch.nn.functional.scaled_dot_product_attention(*x, is_causal=True)
        result.square().sum().backward()
        torch_xla.sync(wait=True)
    """
    run_python(program, XLA_FLAGS=f"--xla_dump_to={tmp_path}/dump")
    modules = tmp_path.glob("dump/*after_optimizations.txt")
    assert (
        max(module.read_text().count(" dot(") for module in modules) == 6
    )  # two, and four backward
