"""torch.compile: its default backend, results that are copies, and ops that read values."""

import pytest
import torch
import torch_xla
from torch.testing import assert_close
from torch_xla.debug import metrics

pytestmark = pytest.mark.usefixtures("fixes")
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@torch.library.custom_op("tests::times_first", mutates_args=())
def times_first(x: torch.Tensor, how: str) -> torch.Tensor:
    first = {
        "tolist": lambda: x.tolist()[0],
        "item": lambda: x[0].item(),
        "copy_": lambda: torch.empty(x.shape).copy_(x).numpy()[0],
        "unread": lambda: x[0],
    }
    return x * first[how]()


times_first.register_fake(lambda x, how: torch.empty_like(x))


def ramp(place, start=1, size=3):
    return torch.arange(start, start + size).float().to(place)


@slow
def test_a_model_trains_with_no_backend_named(device):
    def losses(place, compile):
        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)).to(place)
        run, optimizer = compile(net), torch.optim.SGD(net.parameters(), lr=0.1)
        for rows in (4, 4, 5, 6):
            optimizer.zero_grad()
            run(torch.randn(rows, 3).to(place)).sin().sum().backward()
            optimizer.step()
            torch_xla.sync()
        return [x.cpu() for x in net.state_dict().values()]

    got = losses(device, lambda net: torch.compile(net, mode="reduce-overhead"))
    assert_close(got, losses("cpu", lambda net: net), rtol=1e-4, atol=1e-4)


@slow
def test_numbers_and_sizes_may_change(device):
    run = torch.compile(lambda x, scale: x * scale + 1)
    for size, scale in [(3, 0.5), (3, 1.5), (3, 2.5), (4, 3.5), (5, 4.5)]:
        assert_close(run(ramp(device, size=size), scale).cpu(), ramp("cpu", size=size) * scale + 1)


def test_each_graph_gets_its_devices_backend(device, monkeypatch):
    seen = []
    monkeypatch.setattr(
        "torch._inductor.compile_fx.compile_fx", lambda graph, *_, **__: seen.append(graph) or graph
    )
    run = torch.compile(lambda place: torch.ones(2, device=place) + 1)
    assert (run(device).tolist(), len(seen)) == ([2, 2], 0)
    assert (run(torch.device("cpu")).tolist(), len(seen)) == ([2, 2], 1)


def twins(x, _y):
    z = x + 1
    return z, z.clone(), z, z.clone().clone()


def swap(x, y):
    kept = x.clone()
    x.copy_(y)
    y.copy_(kept)
    return (kept,)


@pytest.mark.parametrize(
    "fn",
    [
        twins,
        swap,
        lambda x, y: (x.clone(), x.clone(), x),
        pytest.param(lambda x, y: (x.copy_(y), y.clone()), marks=slow),
        pytest.param(lambda x, y: (x[1:].copy_(y[:1]) + 0, x.detach()), marks=slow),
        pytest.param(lambda x, y: (torch.tensor([1.0]).to(x.device), x[:0].clone()), marks=slow),
        pytest.param(lambda x, y: (z := x > 1, z.clone(), z.detach()), marks=slow),
    ],
)
def test_a_write_to_a_result_reaches_only_its_aliases(fn, device):
    def states(fn, place):
        seen = []
        for start in (1, 5):
            inputs = ramp(place, start), ramp(place, -start)
            tensors = [*fn(*inputs), *inputs]
            for number, tensor in enumerate(tensors):
                tensor.fill_(number)
                torch_xla.sync()
                seen.append([x.tolist() for x in tensors])
        return seen

    assert states(torch.compile(fn, backend="openxla"), device) == states(fn, "cpu")


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=slow)])
@pytest.mark.parametrize(
    "how", ["tolist", *(pytest.param(x, marks=slow) for x in ("item", "copy_"))]
)
def test_a_custom_op_reads_at_each_call(how, dynamic, device):
    def fn(x):
        return times_first(x + 1, how) - 1

    run = torch.compile(fn, backend="openxla", dynamic=dynamic)
    for start in (1, 2):
        assert_close(run(ramp(device, start)).cpu(), fn(ramp("cpu", start)))


@slow
def test_an_op_on_the_host_follows_its_input_under_dynamic_shapes(device):
    def fn(x):
        return torch.special.zeta(x + 1, x) * 2

    run = torch.compile(fn, backend="openxla", dynamic=True)
    for start in (1, 2):
        assert_close(run(ramp(device, start)).cpu(), fn(ramp("cpu", start)))


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=slow)])
def test_a_custom_op_that_reads_nothing_stays_in_the_one_program(dynamic, device):
    run = torch.compile(
        lambda x: times_first(x + 1, "unread") - 1, backend="openxla", dynamic=dynamic
    )
    run(x := ramp(device)).cpu()
    metrics.clear_all()
    assert run(x).tolist() == [3, 5, 7]
    assert metrics.metric_data("ExecuteTime")[0] == 1
    assert not metrics.counter_value("xla::add")
