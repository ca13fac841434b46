"""A loop with no `sync()` stops compiling, and one that syncs for itself is left alone."""

import concurrent.futures
import contextlib
import threading

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
import torch_xla
from torch import nn
from torch_xla.core import xla_model

import torch_bridge
from counters import compiles, compiles_by_turn, count
from torch_bridge._runtime import steps, xla

pytestmark = pytest.mark.usefixtures("fixes")
slow = pytest.mark.slow


def noise(device, *shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device)


def built(make, device):
    torch.manual_seed(0)
    return make().to(device)


@pytest.fixture
def ends(monkeypatch):
    """Gains an entry for each step that is ended for the program."""
    seen, end_step = [], steps.end_step
    monkeypatch.setattr(steps, "end_step", lambda device: seen.append(end_step(device)))
    return seen


def solver(device):
    state = [noise(device, 13)]

    def turn(_):
        state[0] = (state[0] + state[0].flip(0)).tanh()
        bool(state[0].max() > 2)

    return turn, state


def training(optimizer=torch.optim.SGD, every=1, accumulate=1, early=False, forward=None):
    def make(device):
        net = built(lambda: nn.Sequential(nn.Linear(3, 7), nn.Tanh(), nn.Linear(7, 1)), device)
        update = optimizer(net.parameters(), 0.05)

        def turn(index):
            x = noise(device, 5, 3, seed=index)
            loss = (forward(net, x) if forward else net(x)).square().mean()
            if early:
                loss.item()
            loss.backward()
            if index % accumulate == accumulate - 1:
                update.step()
                update.zero_grad()
            if not early and index % every == every - 1:
                loss.item()

        return turn, list(net.parameters())

    return make


def checkpointed(net, x):
    def segment(x):
        hidden = net[0](x)
        hidden.sum().item()
        return net[1:](hidden)

    return torch.utils.checkpoint.checkpoint(segment, x, use_reentrant=False)


def several_metrics(device):
    totals = [noise(device, 17), noise(device, 19)]

    def turn(_):
        totals[0] = totals[0].sin().cos()
        totals[1] = totals[1].sin()
        for total in totals:
            total.mean().cpu()

    return turn, totals


def batches_by_bounds(device):
    data, scores = noise(device, 40, 23), []
    return lambda i: scores.append(data[2 * i : 2 * i + 2].exp().sum().item()), scores


def batches_cut_beforehand(device):
    batches, scores = noise(device, 40, 29).split(2), []
    return lambda i: scores.append(batches[i].exp().sum().item()), scores


def rows_in_turn(device):
    rows, seen = list(noise(device, 41)), []
    return lambda i: seen.append(rows[i].item()), seen


def history(device):
    state = [noise(device, 31), torch.zeros(12, 31, device=device)]

    def turn(index):
        state[0] = state[0].cos()
        state[1][index] = state[0]
        state[0].sum().item()

    return turn, state


def host_op_in_the_loop(device):
    state = [noise(device, 37)]

    def turn(_):
        state[0] = state[0].cos()
        (state[0] > 2).nonzero()

    return turn, state


@pytest.mark.parametrize(
    ("loop", "warm"),
    [
        (solver, 5),
        (training(), 5),
        (several_metrics, 6),
        (batches_by_bounds, 5),
        (batches_cut_beforehand, 5),
        (rows_in_turn, 5),
        (history, 5),
        (host_op_in_the_loop, 5),
        pytest.param(training(torch.optim.AdamW), 5, marks=slow),
        pytest.param(training(torch.optim.RMSprop, early=True), 5, marks=slow),
        pytest.param(training(every=3), 15, marks=slow),
        pytest.param(training(accumulate=3), 13, marks=slow),
        pytest.param(training(every=1000), 34, marks=slow),
        pytest.param(training(forward=checkpointed), 6, marks=slow),
    ],
)
def test_a_loop_stops_compiling_and_gives_the_cpus_values(device, loop, warm):
    (turn, got), (turn_on_cpu, want) = loop(device), loop("cpu")
    first = compiles_by_turn(turn, warm)
    later = [compiles_by_turn(lambda _, i=i: turn(i), 1)[0] for i in range(warm, warm + 6)]
    compiles_by_turn(turn_on_cpu, warm + 6)
    assert any(first)
    assert later == [0] * 6
    torch.testing.assert_close(got, want, check_device=False, rtol=1e-4, atol=1e-5)


def test_pieces_that_every_turn_uses_end_no_step(device, ends):
    first, second = noise(device, 6).chunk(2)
    compiles_by_turn(lambda i: (first * noise(device, 3, seed=i) + second).sum().item(), 7)
    assert not ends


def test_a_turn_takes_one_execution(device):
    turn, _ = solver(device)
    compiles_by_turn(turn, 5)
    before = count("ExecuteTime")
    compiles_by_turn(turn, 3)
    assert count("ExecuteTime") == before + 3


def test_draws_do_not_depend_on_where_steps_end(device, ends):
    def draws():
        torch.manual_seed(1)
        turn, found = lambda _: found.append(torch.rand(3, device=device).tolist()), []
        return compiles_by_turn(turn, 7), found

    with torch_bridge.enabled(skip="without_sync"):
        _, want = draws()
    assert not ends
    counts, got = draws()
    assert ends
    assert counts[-2:] == [0, 0]
    assert got == want


def test_copies_and_aliases_outlive_the_donation_of_their_buffer(device, ends):
    def run(where):
        weight, kept = noise(where, 2, 3), []
        alias = weight.detach()
        for _ in range(7):
            kept.append(weight.clone())
            weight.sin_()
            weight.sum().item()
        return kept, alias[1], weight

    torch.testing.assert_close(run(device), run("cpu"), check_device=False)
    assert ends


def test_a_bad_index_is_still_reported(device, ends):
    def turn(index):
        state[0] = state[0].sin()[torch.tensor([0, index]).to(device)]
        state[0] = state[0].repeat(3)
        state[0].sum().item()

    state = [noise(device, 6)]
    compiles_by_turn(turn, 6)
    assert ends
    with pytest.warns(RuntimeWarning, match="the index 6"):
        turn(6)


def test_step_closures_wait_for_the_programs_sync(device, ends):
    seen = []
    xla_model.add_step_closure(seen.append, [1])
    compiles_by_turn(solver(device)[0], 6)
    assert (bool(ends), seen) == (True, [])
    torch_xla.sync()
    assert seen == [1]


class Checked(nn.Linear):
    def forward(self, x):
        bool(x.isfinite().all())
        return super().forward(x)


def reads_in_each_layer(net, x):
    net(x)


def reads_of_each_state(_net, x):
    states = [x := x.sin().cos() for _ in range(6)]
    return [state.mean().item() for state in states]


def reads_on_several_lines(_net, x):
    def shown(x):
        x.sum().item()
        return x.sin()

    x = shown(x)
    x = shown(x)
    x = shown(x)
    x = shown(x)
    return shown(x)


def reads_of_small_batches(_net, x):
    return [(x * noise(x.device, 2, seed=seed)).sum().item() for seed in range(6)]


def short_inner_loop(_net, x):
    return [(x := x.tanh()).sum().item() for _ in range(3)]


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(reads_in_each_layer, marks=slow),
        reads_of_each_state,
        reads_on_several_lines,
        reads_of_small_batches,
        short_inner_loop,
    ],
)
def test_a_program_that_syncs_runs_the_same_graphs(device, body, ends):
    net = built(lambda: nn.Sequential(*(Checked(2, 2) for _ in range(6))), device)

    def run():
        torch_xla.sync()
        before = compiles(), count("ExecuteTime")
        for seed in range(3):
            body(net, noise(device, 2, seed=seed))
            torch_xla.sync()
        return compiles() - before[0], count("ExecuteTime") - before[1]

    with torch_bridge.enabled(skip=["without_sync", "changing_index"]):
        _, executions = run()
    assert run() == (0, executions)
    assert not ends


def test_an_inner_loop_is_left_alone_once_a_sync_has_followed_it(device, ends):
    turn, _ = solver(device)
    counts = []
    for _ in range(3):
        compiles_by_turn(turn, 6)
        torch_xla.sync()
        counts.append(len(ends))
    assert counts == [3, 3, 3]


def test_a_sync_between_two_runs_is_no_part_of_either(device, ends):
    for _ in range(2):
        compiles_by_turn(solver(device)[0], 6)
        torch_xla.sync()
    assert len(ends) == 6


def test_a_sync_every_few_updates_is_enough(device, ends):
    weight = nn.Parameter(noise(device, 2))
    weight.grad, update = noise(device, 2), torch.optim.SGD([weight], 0.1)
    for index in range(40):
        update.step()
        if index % 8 == 7:
            torch_xla.sync()
    assert not ends


def test_no_step_ends_in_a_backward_pass(device, ends):
    y = x = noise(device, 2).requires_grad_()
    state = [noise(device, 2)]

    def hook(gradient):
        state[0] = state[0] + gradient
        state[0].sum().item()

    for _ in range(6):
        (y := y.sin()).register_hook(hook)
    y.sum().backward()
    assert not ends
    assert xla.pending([x.grad])


def test_no_step_ends_while_a_loops_body_is_traced(device, ends):
    from torch_xla.experimental.fori_loop import fori_loop

    def body(x):
        compiles_by_turn(solver(device)[0], 5)
        return x * 2

    start, stop = torch.tensor([0, 3]).to(device)
    assert fori_loop(start, stop, body, torch.ones(1).to(device))[1].item() == 8
    assert not ends


@contextlib.contextmanager
def thread_that_may_trace():
    go_on = threading.Event()
    other = threading.Thread(target=lambda: go_on.wait())
    other.start()
    try:
        yield
    finally:
        go_on.set()
        other.join()


def test_no_step_ends_while_another_thread_may_trace(device, ends):
    with thread_that_may_trace():
        compiles_by_turn(solver(device)[0], 5)
    assert not ends


def test_a_thread_that_awaits_the_loop_does_not_hold_it_up(device, ends):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(compiles_by_turn, solver(device)[0], 6).result()
    assert ends


def test_no_replica_ends_a_step_alone(run_python):
    program = """
        import torch, torch_xla, torch_bridge
        torch_bridge.enable()

        def is_left_pending():
            x = torch.ones(3).to(torch_xla.device())
            for _ in range(5):
                (x := x.sin()).sum().item()
            return torch_xla._XLAC._check_tensor_need_materialization([x])[0]

        assert not is_left_pending()
        torch_xla.core.xla_model.set_replication(torch_xla.device(), ["xla:0", "xla:1"])
        assert not torch_bridge._fixes.modes.without_sync.can_end_step()
    """
    run_python(program, CPU_NUM_DEVICES="2")


@slow
def test_a_compiled_model_with_a_plain_optimizer(device):
    def run(where):
        net = built(lambda: nn.Linear(3, 11), where)
        update = torch.optim.SGD(net.parameters(), 0.05, momentum=0.9)
        forward = net if where == "cpu" else torch.compile(net, backend="openxla")

        def turn(index):
            update.zero_grad()
            loss = F.softplus(forward(noise(where, 4, 3, seed=index))).mean()
            loss.backward()
            update.step()
            loss.item()

        return compiles_by_turn(turn, 11)[-3:], net.weight

    torch.testing.assert_close(run(device), run("cpu"), check_device=False)


def test_sharded_loops(run_python):
    program = """
        import numpy as np, torch, torch_xla, torch_bridge
        from torch_xla.debug import metrics
        from torch_xla.distributed import spmd
        torch_bridge.enable()
        torch_xla.runtime.use_spmd()
        device, mesh = torch_xla.device(), spmd.Mesh(np.arange(2), (2,))
        want, scales = torch.linspace(0, 1, 24).view(8, 3), torch.linspace(1, 2, 10)
        x, on_device, counts = want.to(device), scales.to(device), []
        spmd.mark_sharding(x, mesh, (0, None))
        for i in range(10):
            x, want = (x * on_device[i]).sin(), (want * scales[i]).sin()
            x.sum().item()
            counts.append(metrics.counter_value("UncachedCompile"))
        assert counts[5] == counts[-1], counts
        for i in range(4):
            assert "xla_ops" not in torch_xla._XLAC._get_xla_tensors_text([x[i]])
            torch_xla.sync()
        torch.testing.assert_close(x.cpu(), want)
    """
    run_python(program, CPU_NUM_DEVICES="2")


@slow
def test_the_count_of_updates_does_not_break_a_compiled_optimizer(device):
    def run(where):
        weight = nn.Parameter(noise(where, 2))
        weight.grad, update = noise(where, 2, seed=1), torch.optim.SGD([weight], 0.1)
        step = torch.compile(
            lambda: update.step(), backend="eager" if where == "cpu" else "openxla"
        )
        for _ in range(36):
            step()
        return weight

    torch.testing.assert_close(run(device), run("cpu"), check_device=False)
