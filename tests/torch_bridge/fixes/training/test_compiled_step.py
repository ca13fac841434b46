"""A whole training step under torch.compile: the CPU's weights, with nothing traced."""

import copy
import functools
from textwrap import dedent

import pytest
import torch
import torch_xla
from torch import nn
from torch.optim import SGD, Adagrad, AdamW, NAdam, RMSprop
from torch.testing import assert_close
from torch_xla.debug import metrics

from counters import count

pytestmark = [pytest.mark.usefixtures("fixes"), pytest.mark.filterwarnings("ignore:.*lr_scheduler")]
slow = pytest.mark.slow
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(fn, place, **options):
    return fn if place == CPU else torch.compile(fn, **options)


def ops_traced():
    """But for those that hand on a buffer."""
    names = {name for name in metrics.counter_names() if name.startswith("xla::")}
    return names - {"xla::detach_copy", "xla::_to_copy", "xla::_to_cpu"}


class Training:
    """The third batch overflows."""

    def __init__(self, place, kind, clip="clip_grad_norm_", scaled=True, **options):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).to(place)
        self.optimizer, self.clip = (
            kind(self.model.parameters(), lr=0.1),
            clip and getattr(nn.utils, clip),
        )
        self.scaler = torch.amp.GradScaler(place.type, 8.0, growth_interval=2, enabled=scaled)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.8)
        self.batches = [torch.randn(5, 3) for _ in range(6)]
        self.batches[2][0, 0] = torch.inf if scaled else 0
        self.batches = [batch.to(place) for batch in self.batches]
        self.step = compiled(self._step, place, **options)

    def _step(self, batch):
        loss = self.model(batch).square().mean()
        self.scaler.scale(loss).backward()
        if self.clip:
            self.scaler.unscale_(self.optimizer)
            self.clip(self.model.parameters(), 0.1)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return loss

    def run(self, start, stop):
        for batch in self.batches[start:stop]:
            self.step(batch)
            self.schedule.step()
            torch_xla.sync()
        return self

    def parts(self):
        return self.model, self.optimizer, self.scaler, self.schedule

    def outcome(self):
        model, optimizer, scaler, _ = (part.state_dict() for part in self.parts())
        return model, optimizer["state"], scaler


FUSED = functools.partial(AdamW, fused=True)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (AdamW, {}),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                (functools.partial(SGD, momentum=0.9), {"backend": "openxla", "scaled": False}),
                (RMSprop, {"clip": "clip_grad_value_"}),
                (NAdam, {"clip": None}),
                (FUSED, {}),
                (FUSED, {"clip": None}),
                (functools.partial(SGD, fused=True), {"clip": None}),
                (functools.partial(Adagrad, fused=True), {"clip": None}),
            ]
        ),
    ],
)
def test_a_step_traces_nothing_and_gives_the_cpus_weights(kind, options, device):
    training = Training(device, kind, **options).run(0, 2)
    metrics.clear_all()
    with torch.compiler.set_stance("fail_on_recompile"):
        training.run(2, 6)
    assert (ops_traced(), count("CompileTime"), count("TensorsGraphSize")) == (set(), 0, 0)
    want = Training(CPU, kind, **options).run(0, 6).outcome()
    assert_close(training.outcome(), want, check_device=False)


@slow
@pytest.mark.parametrize("kind", [AdamW, FUSED])
def test_state_is_resumed_by_a_step_that_is_warm(kind, device):
    saved = [copy.deepcopy(part.state_dict()) for part in Training(CPU, kind).run(0, 3).parts()]
    training = Training(device, kind).run(0, 2)
    for part, state in zip(training.parts(), saved, strict=True):
        part.load_state_dict(state)
    got = training.run(3, 6).outcome()
    assert_close(got, Training(CPU, kind).run(0, 6).outcome(), check_device=False)


def weights_after(program, place):
    """`program` takes the weights and gives a step, which is compiled. Nothing calls `sync()`."""
    weights = [torch.arange(1.0, 4).to(place).requires_grad_() for _ in range(2)]
    step = compiled(program(weights), place)
    for number in range(4):
        before = count("CompileTime")
        step()
        assert number < 3 or count("CompileTime") == before
    return weights


def with_a_closure(weights):
    optimizer = AdamW(weights, lr=torch.tensor(0.1))

    def closure():
        optimizer.zero_grad()
        assert torch.compiler.is_compiling() == weights[0].is_xla
        (weights[0] * weights[1]).sum().backward()

    return lambda: optimizer.step(closure)


def with_one_gradient_for_both(weights):
    optimizer = SGD(weights, lr=0.1, momentum=0.5)

    def step():
        optimizer.zero_grad(set_to_none=False)
        (weights[0] + weights[1]).square().sum().backward()
        optimizer.step()

    return step


def with_weights_that_share_memory(weights):
    weights[1].data = weights[0].data
    return with_one_gradient_for_both(weights)


def with_a_sync_inside(weights):
    step = with_one_gradient_for_both(weights)
    return lambda: (step(), torch_xla.sync())


def with_the_optimizer_alone(weights):
    weights[0].grad = torch.ones(3).to(weights[0].device)
    weights[1].grad = weights[0].grad.clone()
    return AdamW(weights, lr=0.1).step


@pytest.mark.parametrize(
    "program",
    [
        with_the_optimizer_alone,
        pytest.param(with_a_closure, marks=slow),
        pytest.param(with_one_gradient_for_both, marks=slow),
        pytest.param(with_weights_that_share_memory, marks=slow),
        pytest.param(with_a_sync_inside, marks=slow),
    ],
)
def test_other_kinds_of_step(program, device):
    assert_close(weights_after(program, device), weights_after(program, CPU), check_device=False)


@slow
def test_clipping_stays_in_a_graph_that_must_be_whole(device):
    def program(place):
        weight = torch.ones(3).to(place).requires_grad_()
        weight.grad = torch.arange(3.0).to(place)
        clip = compiled(lambda: nn.utils.clip_grad_norm_([weight], 1.0), place, fullgraph=True)
        return clip(), weight.grad

    assert_close(program(device), program(CPU), check_device=False)


@slow
def test_an_optimizer_on_the_cpu_is_still_compiled():
    graphs, weight = [], torch.ones(3, requires_grad=True)
    optimizer, weight.grad = SGD([weight], lr=0.5), torch.ones(3)

    def step():
        nn.utils.clip_grad_norm_([weight], 2.0)
        optimizer.step()

    torch.compile(step, backend=lambda graph, _: graphs.append(graph.code) or graph)()
    assert weight.tolist() == [0.5] * 3
    assert "norm" in "".join(graphs)
    assert "add_" in "".join(graphs)


@pytest.fixture
def run_with_these_tests(run_python, request):
    folders = [str(request.path.parent), str(request.config.rootpath / "tests/support")]
    prelude = f"import sys, torch_bridge; sys.path += {folders!r}; from test_compiled_step import *"
    return lambda program, **variables: run_python(f"{prelude}\n{dedent(program)}", **variables)


def test_on_a_second_device_and_after_a_program_has_left_the_cache(run_with_these_tests):
    program = """
        from torch_bridge._runtime.state import default_device

        torch_bridge.enable()
        want = weights_after(with_the_optimizer_alone, CPU)
        for name in ("xla:0", "xla:1", "xla:0"):
            with default_device(name):
                got = weights_after(with_the_optimizer_alone, torch.device(name))
                assert_close(got, want, check_device=False)
            if name == "xla:1":
                for size in range(2, 10):
                    torch.ones(size, device="xla:0").cpu()
    """
    run_with_these_tests(program, CPU_NUM_DEVICES="2", XLA_COMPILATION_CACHE_SIZE="6")


@pytest.mark.parametrize(
    ("setting", "variables", "tolerance"),
    [
        ("torch_xla.runtime.use_spmd()", {"CPU_NUM_DEVICES": "2"}, 1e-5),
        ("torch_xla.experimental.eager_mode(True)", {}, 1e-5),
        ("", {"XLA_USE_BF16": "1"}, 0.05),
    ],
)
def test_in_other_modes(setting, variables, tolerance, run_with_these_tests):
    program = f"""
        import torch_xla.distributed.spmd as spmd

        {setting}
        torch_bridge.enable()
        kind = functools.partial(SGD, momentum=0.9)
        training = Training(torch_xla.device(), kind)
        weight = training.model[0].weight
        if torch_xla.runtime.is_spmd():
            spmd.mark_sharding(weight, spmd.Mesh([0, 1], (2,), ("rows",)), ("rows", None))
        sharding = torch_xla._XLAC._get_xla_sharding_spec(weight)
        got, want = training.run(0, 6).outcome(), Training(CPU, kind).run(0, 6).outcome()
        assert_close(got, want, check_device=False, atol={tolerance}, rtol=0)
        assert torch_xla._XLAC._get_xla_sharding_spec(weight) == sharding
    """
    run_with_these_tests(program, **variables)
