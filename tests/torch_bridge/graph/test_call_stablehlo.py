import math

import jax
import pytest
import torch
import torch_xla
from torch_xla.debug import metrics

import stablehlo
from counters import ops_run_on_host
from torch_bridge import call_stablehlo

Spec = jax.ShapeDtypeStruct
BY_HAND = """
func.func @main(%x: tensor<2xf32>, %unused: tensor<i1>) -> tensor<2xf32> {
  %0 = call @twice(%x) : (tensor<2xf32>) -> tensor<2xf32>
  return %0 : tensor<2xf32>
}
func.func private @twice(%x: tensor<2xf32>) -> tensor<2xf32> {
  %0 = stablehlo.add %x, %x : tensor<2xf32>
  return %0 : tensor<2xf32>
}
"""


def count(name):
    return metrics.counter_value(name) or 0


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "complex64"])
def test_round_trip_of_nan_to_num(device, dtype, portable):
    x = torch.tensor([math.nan, math.inf, -math.inf, 0.1], dtype=getattr(torch, dtype))
    module = stablehlo.export("nan_to_num", Spec((4,), dtype), nan=-math.inf, portable=portable)
    assert_same(call_stablehlo(module, x.to(device)).cpu(), x.nan_to_num(nan=-math.inf))


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_several_results_and_exact_int64(device, platform):
    x = torch.tensor([[3, 1, 3], [0, 2, 1]]) - 2**60
    module = stablehlo.export("cummax", Spec((2, 3), "int64"), 1, platform=platform, portable=True)
    found = call_stablehlo(module, x.to(device))
    assert type(found) is tuple
    assert_same([part.cpu() for part in found], list(x.cummax(1)))


@pytest.mark.parametrize("portable", [False, True])
def test_round_trip_of_ops_from_outside_the_stablehlo_dialect(device, portable):
    x, y, spec = torch.tensor([-2.0, 0.5]), torch.tensor([0.0, 0.0]), Spec((2,), "float32")
    step = stablehlo.export("nextafter", spec, spec, portable=portable)
    assert_same(call_stablehlo(step, x.to(device), y.to(device)).cpu(), x.nextafter(y))
    gelu = call_stablehlo(stablehlo.export("gelu", spec, portable=portable), x.to(device))
    torch.testing.assert_close(gelu.cpu(), torch.nn.functional.gelu(x))


def test_the_call_stays_in_the_lazy_graph_and_compiles_once(device):
    steps = [torch.tensor([step, 5.0]).to(device) for step in range(3)]
    flag = torch.tensor([True]).to(device)[0]
    torch_xla.sync()
    metrics.clear_all()
    for step, x in enumerate(steps):
        y = call_stablehlo(BY_HAND, call_stablehlo(BY_HAND, x + 7, flag), flag) - 3
        assert count("UncachedCompile") + count("CachedCompile") == step
        assert y.tolist() == [4 * step + 25, 45]
    assert count("UncachedCompile") == 1
    assert ops_run_on_host() == []


@pytest.mark.parametrize("portable", [False, True])
def test_under_torch_compile(device, portable):
    module = stablehlo.export("relu", Spec((2,), "float32"), portable=portable)
    fn = torch.compile(
        lambda x: call_stablehlo(module, x - 1) * 2, backend="openxla", fullgraph=True
    )
    assert fn(torch.tensor([-3.0, 4.0]).to(device)).tolist() == [0.0, 6.0]


def test_backward_raises_instead_of_losing_the_gradient(device):
    x = torch.ones(2, device=device, requires_grad=True)
    y = call_stablehlo(stablehlo.export("relu", Spec((2,), "float32")), x)
    with pytest.raises(NotImplementedError, match="has no derivative"):
        y.sum().backward()


def test_float32_modules_run_when_the_device_holds_bfloat16(run_python):
    program = """
        import jax, stablehlo, torch, torch_bridge, torch_xla
        module = stablehlo.export("relu", jax.ShapeDtypeStruct((2,), "float32"))
        y = torch_bridge.call_stablehlo(module, torch.tensor([-1.0, 2.0]).to(torch_xla.device()))
        print(y.dtype, (y + 1).tolist())
    """
    assert run_python(program, XLA_USE_BF16="1").stdout.endswith("torch.float32 [1.0, 3.0]\n")


def test_bad_calls_raise_and_leave_the_graph_usable(device):
    x, flag = torch.ones(2, device=device), torch.tensor(True, device=device)
    no_result = "func.func @main(%x: tensor<2xf32>) { return }"
    for args, error, message in [
        ((BY_HAND[:-5], x, flag), ValueError, "not a valid StableHLO module"),
        ((x, flag), TypeError, "expected StableHLO text or the bytes of an artifact, got Tensor"),
        ((no_result, x), ValueError, "at least one argument and one result"),
        ((BY_HAND, x), TypeError, r"takes \(float32\[2\], bool\[\]\), but got 1"),
        ((BY_HAND, x[:1], flag), ValueError, r"float32\[2\] as argument 0, but got float32\[1\]"),
        ((BY_HAND, x.half(), flag), ValueError, r"argument 0, but got float16\[2\]"),
        ((BY_HAND, x, True), TypeError, "argument 1, but got bool, which is no tensor"),
        ((BY_HAND, x.cpu(), flag), RuntimeError, "call_stablehlo takes tensors on the XLA device"),
    ]:
        with pytest.raises(error, match=message):
            call_stablehlo(*args)
    torch_xla.sync()
    assert call_stablehlo(BY_HAND, x, flag).tolist() == [2.0, 2.0]
