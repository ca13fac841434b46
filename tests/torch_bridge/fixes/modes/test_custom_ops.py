"""Ops that a program defines see views and writes as they do on the CPU."""

import contextlib

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import BaseTorchDispatchMode

import torch_bridge

pytestmark = pytest.mark.usefixtures("fixes")


def frame(x: torch.Tensor) -> torch.Tensor:
    result = x.new_zeros(len(x) + 2)
    result[1:-1] = x
    result[:2].add_(1)
    return result


def scale_tail(x: torch.Tensor, others: list[torch.Tensor], *, by: float = 2) -> torch.Tensor:
    x[1:].mul_(by)
    others[0][0] = x[-1]
    return x.sum()


framed = torch.library.custom_op("tests::framed", frame, mutates_args=())
framed.register_fake(lambda x: x.new_empty(x.shape[0] + 2))
framed.register_autograd(lambda _, grad: grad[1:-1])
scale_tail_ = torch.library.custom_op("tests::scale_", scale_tail, mutates_args=["x", "others"])
scale_tail_.register_fake(lambda x, others, by=2: x.new_empty(()))


@torch.library.custom_op("tests::ones_framed", mutates_args=())
def ones_framed(size: int, device: torch.device) -> torch.Tensor:
    return framed(torch.ones(size, device=device))


def writes(x):
    total = scale_tail_(x[:, 1], [x.t()[2]], by=3)
    return framed(x[1]) + total


def ramp(place):
    return torch.arange(9.0).view(3, 3).to(place)


def outcome(fn, place):
    x = ramp(place)
    return [fn(x).cpu(), fn(x).cpu(), x.cpu()]


@pytest.fixture
def library():
    with torch.library._scoped_library("tests_scoped", "FRAGMENT") as library:
        yield library


@pytest.mark.parametrize(
    "mode", [contextlib.nullcontext, torch.inference_mode, BaseTorchDispatchMode]
)
def test_writes_reach_results_and_arguments(mode, device):
    def within(x):
        with mode():
            return writes(x)

    assert_close(outcome(within, device), outcome(writes, "cpu"))


def test_writes_reach_inference_tensors(device):
    with torch.inference_mode():
        assert_close(outcome(writes, device), outcome(writes, "cpu"))


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_compiled_writes(dynamic, device):
    torch.compiler.reset()
    compiled = torch.compile(writes, backend="openxla", fullgraph=True, dynamic=dynamic)
    assert_close(outcome(compiled, device), outcome(writes, "cpu"))


def test_the_cpu_still_compiles_an_op_that_writes():
    torch.compiler.reset()
    compiled = torch.compile(writes, backend="aot_eager", fullgraph=True)
    assert_close(outcome(compiled, "cpu"), outcome(writes, "cpu"))


def test_gradient(device):
    x = ramp(device)[0].requires_grad_()
    framed(x).square().sum().backward()
    assert x.grad.tolist() == [2, 2, 4]


def test_an_op_without_tensors(device):
    result = ones_framed(2, device)
    result[3:].fill_(5)
    assert result.tolist() == [1, 2, 1, 5]


def test_an_op_with_a_kernel_for_the_device(device):
    @torch.library.custom_op("tests::late", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        return -x

    assert op(ramp(device)[0]).tolist() == [0, -1, -2]
    op.register_kernel("xla", frame)
    assert op(ramp(device)[0]).tolist() == [1, 1, 1, 2, 0]


@pytest.mark.parametrize("key", ["CPU", "XLA", "CompositeExplicitAutograd", ""])
def test_an_op_of_a_library_that_returns_what_it_wrote(key, library, device):
    library.define("add_(Tensor(a!) x, Tensor y) -> Tensor(a!)")
    library.impl("add_", lambda x, y: (x[1:].add_(y[1:]), x)[1], key)
    x = ramp(device)
    torch.ops.tests_scoped.add_(x[0], x[1]).neg_()
    assert x.tolist() == [[0, -5, -7], [3, 4, 5], [6, 7, 8]]


def test_the_owner_can_still_functionalize_its_op(library, device):
    library.define("own_(Tensor(a!) x) -> ()")
    library.impl("own_", lambda x: None, "CompositeExplicitAutograd")
    library.impl("own_", lambda x: x.__setitem__(..., 0), "Functionalize")
    torch.ops.tests_scoped.own_(x := ramp(device))
    assert not x.any()


def test_disabling_leaves_no_kernel():
    with torch_bridge.enabled(skip="custom_op"):
        for name in ("tests::framed", "tests::scale_"):
            assert "_runtime/custom_ops" not in torch._C._dispatch_dump(name)
    assert "_runtime/custom_ops" in torch._C._dispatch_dump("tests::framed")
