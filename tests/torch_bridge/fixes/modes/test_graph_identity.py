"""Graphs with the same ops and shapes, wired differently, each run their own program."""

import contextlib
import itertools
import random
import threading
from types import FunctionType

import pytest
import torch
import torch_xla
from torch_xla.core import xla_model
from torch_xla.debug import metrics
from torch_xla.experimental import eager_mode_context

import torch_bridge
from counters import compiles_by_turn, count
from reference import assert_same
from torch_bridge._graph import scalars, wiring
from torch_bridge._graph.markers import marked

pytestmark = pytest.mark.usefixtures("fixes")
# A width for each run, so that none meets a program that another compiled.
WIDTHS = itertools.count(31)

OPS = [
    lambda a, b, c, k: torch.addcmul(a, b, c),
    lambda a, b, c, k: torch.stack([a, b, c]).diff(dim=0).sum(0) + b,
    lambda a, b, c, k: torch.where(a > b, c, -a),
    lambda a, b, c, k: torch.lerp(a, b, c),
    lambda a, b, c, k: a * 2 + b * 3 - c * k,
    lambda a, b, c, k: torch.cat([a, b, c])[1::3].clamp(max=k),
]


def rewirings(seed, steps):
    """The same two layers of ops at each step, with other operands and other numbers."""
    draw = random.Random(seed)
    first, second = draw.sample(OPS, 2)
    for _ in range(steps):
        # Each operand is one of two, and the first is always the same, so that many steps collide.
        picks = [[0, 1, draw.randrange(2)] for _ in range(3)]
        yield _program(first, second, picks, draw.choice([2, 3, 5]))


def _program(first, second, picks, k):
    def program(*inputs):
        hidden = [first(*(inputs[i] for i in pick), k) for pick in picks[:2]]
        return second(*(hidden[i] for i in picks[2]), k)

    return program


def synced(program, inputs):
    result = program(*inputs)
    torch_xla.sync()
    return result.cpu()


def eagerly(program, inputs):
    with eager_mode_context(True):
        return program(*inputs).cpu()


def eagerly_after_tracing(program, inputs):
    result = program(*inputs)
    with eager_mode_context(True):
        return (result + 0).cpu()


def compiled(program, inputs):
    fresh = FunctionType(program.__code__.replace(), globals(), closure=program.__closure__)
    return torch.compile(fresh, backend="openxla", dynamic=False)(*inputs).cpu()


def unlazied(program, inputs):
    result = program(*inputs)
    xla_model.unlazy([result])
    return result.cpu()


WAYS = {
    "sync": synced,
    "cpu": lambda program, inputs: program(*inputs).cpu(),
    "saving": lambda program, inputs: xla_model._maybe_convert_to_cpu([program(*inputs)])[0],
    "unlazy": unlazied,
    "eager": eagerly,
    "eager after tracing": eagerly_after_tracing,
    "compile": compiled,
}


def wrong_steps(way, device, seed, steps=6):
    source, width = torch.Generator().manual_seed(seed), next(WIDTHS)
    inputs = torch.randint(-4, 5, (2, width), generator=source).float().unbind()
    torch_xla.sync()
    return sum(
        not torch.equal(WAYS[way](program, [x.to(device) for x in inputs]), program(*inputs))
        for program in rewirings(seed, steps)
    )


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 5))]
)
@pytest.mark.parametrize("way", WAYS)
def test_rewired_steps(way, seed, device):
    assert wrong_steps(way, device, seed) == 0


@pytest.mark.parametrize("way", WAYS)
def test_the_rewired_steps_go_wrong_without_the_fix(way, device):
    with torch_bridge.enabled(skip="graph_identity"):
        assert any(wrong_steps(way, device, seed, steps=4) for seed in range(5))


def test_this_builds_nodes_are_read_directly(device):
    assert wiring.upload_kind() is not None


@pytest.mark.parametrize("way", ["sync", "saving", "eager"])
def test_a_build_whose_nodes_we_cannot_read(way, device, monkeypatch):
    monkeypatch.setattr(wiring.nodes, "is_known_build", lambda: False)
    with contextlib.ExitStack() as undo:
        undo.callback(wiring.upload_kind.cache_clear)
        wiring.upload_kind.cache_clear()
        with pytest.warns(RuntimeWarning, match="not one of the published builds"):
            assert wrong_steps(way, device, seed=0, steps=4) == 0


def test_a_repeated_step_compiles_once_and_executes_once(device):
    x, weight = torch.ones(next(WIDTHS)).to(device), torch.ones(1).to(device)
    for step in range(5):
        if step == 2:
            metrics.clear_all()
        x = (x * weight + x) * (0.5 + step / 64)
        torch_xla.sync()
        torch_xla.sync()
    assert (count("CompileTime"), count("ExecuteTime")) == (0, 3)


def test_equal_numbers_do_not_change_the_wiring(device):
    x = torch.ones(2).to(device)
    assert len({wiring.digest_of([torch.cat([x * 2, x * 3, x * k])]) for k in (2, 3, 5)}) == 1


@pytest.mark.parametrize("way", ["sync", "unlazy"])
def test_which_upload_was_cloned(way, device):
    p, q = torch.arange(2.0 * next(WIDTHS)).view(2, -1)
    for cloned in (0, 1):
        inputs = [p.to(device), q.to(device)]
        kept = [inputs[cloned].clone(), inputs[1 - cloned], inputs[0] - inputs[1]]
        torch_xla.sync() if way == "sync" else xla_model.unlazy(kept)
        assert_same(kept, [(p, q)[cloned], (p, q)[1 - cloned], p - q])


def test_threads_that_read_while_another_ends_steps(device):
    """The nodes that one thread is reading must outlive the other's `sync()`."""
    x, stop = torch.ones(3).to(device), threading.Event()
    shared = [x]

    def read():
        while not stop.is_set():
            with marked(shared[:]):
                pass

    reader = threading.Thread(target=read)
    reader.start()
    try:
        for _ in range(40):
            y = x
            for _ in range(20):
                y = y * x + y * 0.0
            shared[0] = y
            torch_xla.sync()
    finally:
        stop.set()
        reader.join()
    assert y.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    "first_inputs",
    [
        lambda place, x: (place(torch.tensor(2.0)), place(torch.tensor(2.0))),
        lambda place, x: (
            place(torch.tensor(7.0)),
            place(torch.tensor(4.0)),
        ),  # 7 is a constant too
        lambda place, x: (x, x.detach()),
        lambda place, x: (x, x[:]),
    ],
)
def test_compiled_inputs_that_share_a_buffer_at_first(first_inputs, device):
    def program(a, b):
        return (a - b * 3).add(7.0)

    fresh = FunctionType(program.__code__.replace(), globals())
    run = torch.compile(fresh, backend="openxla")
    first = first_inputs(lambda x: x.to(device), torch.ones(3).to(device))
    assert_same(run(*first), program(*(x.cpu() for x in first)))
    later = [torch.full(first[0].shape, value) for value in (11.0, 5.0)]
    metrics.clear_all()
    assert_same(run(*(x.to(device) for x in later)), program(*later))
    assert count("CompileTime") == 0


REWIRED = """
    import torch, torch_bridge, torch_xla
    torch_bridge.enable()

    def check(place):
        p, q = torch.arange(8.0), torch.arange(8.0) * -3
        for end in (torch_xla.sync, lambda: None):
            for last in (0, 1, 0):
                inputs = [place(p), place(q)]
                result = torch.cat([*inputs, inputs[last]]).view(3, 8)[1:]
                end()
                assert result.tolist() == [q.tolist(), (p, q)[last].tolist()]
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "variables"),
    [
        ("check(lambda x: x.to('xla'))", {"XLA_DISABLE_FUNCTIONALIZATION": "1"}),
        (
            """
    import torch_xla.distributed.spmd as spmd
    torch_xla.runtime.use_spmd()
    mesh = spmd.get_1d_mesh("rows")
    place = lambda x: spmd.mark_sharding(x.to("xla"), mesh, ("rows",)).global_tensor
    check(place)
    run = torch.compile(lambda p, q, k, first: (p - q) * (p if first else q) * k, backend="openxla")
    for k, first in (2.0, True), (3.0, False), (4.0, True), (5.0, True):
        p, q = torch.arange(8.0) + k, torch.ones(8) * k
        torch_xla.debug.metrics.clear_all()
        result = run(place(p), place(q), torch.tensor(k).to("xla"), first)
        assert torch.equal(result.cpu(), (p - q) * (p if first else q) * k)
    assert torch_xla.debug.metrics.counter_value("xla::sub") is None  # not traced again
            """,
            {"CPU_NUM_DEVICES": "4"},
        ),
        (
            """
    from concurrent.futures import ThreadPoolExecutor

    def replica(index):
        device = torch_xla.device(index)
        for _ in range(10):
            check(lambda x: x.to(device))

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(replica, range(3)))
    for last in (0, 1):
        rows = [torch.tensor([value]).to("xla:0") for value in (2.0, 5.0)]
        assert torch.cat([*rows, rows[last]]).to("xla:1").tolist() == [2, 5, (2, 5)[last]]
        target = torch.zeros(4, device="xla:1").copy_(torch.cat([*rows, rows[last], rows[0]]))
        assert target.tolist() == [2, 5, (2, 5)[last], 2]
            """,
            {"CPU_NUM_DEVICES": "3"},
        ),
    ],
    ids=["views without functionalization", "spmd", "a thread for each device"],
)
def test_in_a_process_of_its_own(program, variables, run_python):
    done = run_python(f"{REWIRED}\n    {program.strip()}\n    print('right')", **variables)
    assert done.stdout == "right\n"
    assert "cannot read the graphs" not in done.stderr


def test_a_schedules_old_numbers_are_dropped_with_no_new_compile(device):
    x, sizes = torch.ones(3).to(device), []

    def step(index):
        kept = (x * (0.5 + index / 512)).clamp(-3.5, 3.5).clamp(-3.5, 3.5)  # noqa: F841
        torch_xla.sync()
        sizes.append(scalars._upload.cache_info().currsize)

    with torch_bridge.enabled():
        assert not any(compiles_by_turn(step, 140)[2:])
    assert min(sizes[70:]) < 4 < max(sizes)
