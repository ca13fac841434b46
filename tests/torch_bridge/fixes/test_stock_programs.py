"""Programs that lean on torch_xla's own features, or on what it allows and the CPU does not."""

import math

import pytest
import torch
import torch.nn.functional as F
import torch_xla
from torch._higher_order_ops.while_loop import while_loop
from torch_xla.core import xla_model
from torch_xla.debug import metrics
from torch_xla.experimental.fori_loop import fori_loop

import torch_bridge
from counters import count
from reference import assert_same

pytestmark = pytest.mark.usefixtures("fixes")


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float32])
def test_while_loop(dtype, device):
    def run(loop, place):
        step = place(torch.tensor([2, 5], dtype=dtype))
        state = place(torch.tensor(10)), place(torch.ones(2, dtype=dtype))
        return loop(lambda i, x: i > 3, lambda i, x: (i - 2, x.clamp(max=40) * 3 + step), state)

    def in_python(condition, body, state):
        while condition(*state):
            state = body(*state)
        return state

    assert_same(list(run(while_loop, lambda x: x.to(device))), list(run(in_python, torch.clone)))


def test_fori_loop(device):
    start, stop, total = (torch.tensor(value).to(device) for value in (2, 7, 3))
    assert fori_loop(start, stop, lambda x: x + 4, total)[1].item() == 23


def copied(x):
    return torch.empty(x.shape).copy_(x).tolist()


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.cpu().tolist(),
        lambda x: x.tolist(),
        lambda x: x[-1].item(),
        lambda x: x.unique(return_counts=True)[1].tolist(),
        lambda x: xla_model._maybe_convert_to_cpu([x.to(torch_xla.device())])[0].tolist(),
        copied,
    ],
)
def test_read_backs_that_differ_only_in_wiring(read, device):
    def steps(place):
        p, q = (place(torch.tensor([value])).neg() for value in (2.0, 8.0))
        return [read(torch.cat([p, q, last])) for last in (p, q)]

    want = steps(torch.clone)
    assert steps(lambda x: x.to(device)) == want
    metrics.clear_all()
    assert steps(lambda x: x.to(device)) == want
    assert count("CompileTime") == 0


@pytest.mark.parametrize(
    ("program", "refusal"),
    [
        (lambda x, place: F.avg_pool3d(place(x.bfloat16().view(1, 1, 2, 3)), 1), "not implemented"),
        (lambda x, place: F.layer_norm(place(x), [3], place(x[0].bfloat16())), "mixed dtype"),
        (lambda x, place: place(x) * x[0], "`other` is on cpu"),
        (lambda x, place: place(x.to(torch.uint32)) > 1, "not implemented"),
        (lambda x, place: (place(x.to(torch.float8_e4m3fn)) * 2).float(), "not implemented"),
    ],
)
def test_only_strict_refuses_dtypes_and_devices(program, refusal, device):
    x = torch.arange(6.0).view(2, 3)
    got = program(x, lambda tensor: tensor.to(device))
    assert_same(got.float(), program(x, torch.Tensor.float).float())
    with torch_bridge.enabled(strict=True), pytest.raises(RuntimeError, match=refusal):
        program(x, lambda tensor: tensor.to(device))


@pytest.mark.parametrize(
    "program",
    [
        lambda x: x / 2**63,
        lambda x: x * (2**64 - 1),
        lambda x: x.clamp(max=math.nan),
        lambda x: x.clamp(0, math.nan),
        lambda x: x.clamp_min(math.nan),
    ],
)
def test_unusual_scalars(program, device):
    x = torch.arange(4.0)
    assert_same(program(x.to(device)), program(x))


def test_tracing_allocates_nothing_at_full_size(device):
    side = 2**20  # 4 TiB in float32
    huge = torch.zeros(1, side, device=device).repeat(side, 1)
    assert huge.logcumsumexp(1).amax(0).shape == (side,)
    with pytest.raises(RuntimeError, match="must match the size"):
        huge.hypot(huge[:, 1:])
    with pytest.raises(RuntimeError, match="without overflow"):
        huge.half().clamp(max=1e6)


def test_few_scalars_stay_on_the_device(device):
    def alive():
        return metrics.counter_value("CreateXlaTensor") - metrics.counter_value("DestroyXlaTensor")

    x = torch.ones(2, device=device)
    x * 0.5
    before = alive()
    for step in range(1000):
        x * (step / 1000)
    assert alive() - before <= 100
