"""Seeds, generators and dropout. tests/parity compares the distributions."""

import concurrent.futures
import copy
import multiprocessing
import pickle
import threading

import pytest
import torch
import torch.nn.functional as F
import torch_xla

from torch_bridge._dispatch import stacks

pytestmark = pytest.mark.usefixtures("fixes")
OriginalGenerator = torch.Generator

DRAWS = {
    "rand": lambda x, g: torch.rand(5, device=x.device, generator=g),
    "randn": lambda x, g: torch.randn(5, device=x.device, dtype=torch.bfloat16, generator=g),
    "randint": lambda x, g: torch.randint(9, (5,), device=x.device, generator=g),
    "randperm": lambda x, g: torch.randperm(9, device=x.device, generator=g),
    "bernoulli": lambda x, g: torch.bernoulli(x / 2, generator=g),
    "bernoulli_": lambda x, g: x.bernoulli_(0.5, generator=g),
    "exponential_": lambda x, g: x.exponential_(generator=g),
    "cauchy_": lambda x, g: x.cauchy_(1, 2, generator=g),
    "trunc_normal_": lambda x, g: torch.nn.init.trunc_normal_(x, generator=g),
    "multinomial": lambda x, g: torch.multinomial(x, 3, generator=g),
    "normal": lambda x, g: torch.normal(x[:1], x, generator=g),
    "poisson": lambda x, g: torch.poisson(x, generator=g),
    "binomial": lambda x, g: torch.binomial(x * 9, x / 2, generator=g),
    "gamma": lambda x, g: torch._standard_gamma(x, generator=g),
    "dirichlet": lambda x, g: torch._sample_dirichlet(x, generator=g),
    "geometric_": lambda x, g: x.geometric_(0.1, generator=g),
    "log_normal_": lambda x, g: x.log_normal_(generator=g),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=list(DRAWS))
def test_a_device_generator_gives_the_cpus_numbers(device, draw):
    def twice(place):
        source = torch.Generator(place).manual_seed(3)
        draws = [draw(torch.ones(8).to(place), source) for _ in range(2)]
        assert draws[0].device == source.device == place
        return [x.cpu() for x in draws]

    torch.testing.assert_close(twice(device), twice(torch.device("cpu")))


def test_generators_are_still_generators(device):
    assert type(torch.Generator()) is OriginalGenerator
    for source in (torch.Generator(), torch.Generator(device=device)):
        source.manual_seed(4)
        for twin in (pickle.loads(pickle.dumps(source)), copy.deepcopy(source)):
            assert isinstance(twin, torch.Generator)
            assert twin.device == source.device
            assert torch.equal(twin.get_state(), source.get_state())


def test_cpu_generators_compile_and_script():
    def draw(x: torch.Tensor, other: OriginalGenerator):
        source = torch.Generator()
        source.manual_seed(2)
        return x + torch.rand(3, generator=source)

    arguments = torch.ones(3), torch.Generator()
    for compiled in (torch.compile(draw, backend="eager"), torch.jit.script(draw)):
        assert torch.equal(compiled(*arguments), draw(*arguments))


def test_a_seed_in_a_fork_ends_with_it(device):
    def draw(fork):
        torch.manual_seed(-1)
        if fork:
            with torch.random.fork_rng():
                torch.manual_seed(2)
        return torch.rand(4, device=device).cpu()

    assert torch.equal(draw(True), draw(False))


def in_a_fork(fn):
    child = multiprocessing.get_context("fork").Process(target=fn)
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_leaves_the_devices_seed_alone(device):
    """Its lock may be held by a thread that the worker does not have."""

    def work():
        torch_xla._XLAC._xla_set_rng_seed = torch_xla._XLAC._xla_get_rng_seed = None
        with torch.random.fork_rng():
            torch.manual_seed(1)

    in_a_fork(work)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_waits_for_our_lock():
    held = threading.Event()

    def hold():
        with stacks.lock:
            held.set()
            threading.Event().wait(0.2)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(hold)
        held.wait()
        in_a_fork(torch.inference_mode()(lambda: None))


def test_a_seed_waits_for_the_runtime(run_python):
    run_python("""
        import torch, torch_xla, torch_bridge

        torch_bridge.enable()
        torch.manual_seed(7)
        with torch.random.fork_rng(), torch.inference_mode():
            torch.manual_seed(8)
        assert not torch_xla._XLAC._xla_runtime_is_initialized()
        first = torch.rand(4, device="xla").cpu()
        torch.manual_seed(7)
        assert torch.equal(first, torch.rand(4, device="xla").cpu())
    """)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("p", "train"), [(0.1, True), (0, True), (1, True), (0.5, False)])
def test_native_dropout_has_the_cpus_values_and_gradient(device, dtype, p, train):
    def outcomes(place):
        x = torch.ones(512, dtype=dtype).to(place).requires_grad_()
        y, mask = torch.native_dropout(x, p, train)
        y.sum().backward()
        assert (y.dtype, mask.dtype) == (dtype, torch.bool)
        return set(zip(*(t.cpu().tolist() for t in (y, mask, x.grad)), strict=True))

    assert outcomes(device) == outcomes("cpu")


def test_compiled_dropout_draws_anew_at_each_call(device):
    dropout = torch.compile(lambda x: F.dropout(x, 0.2), backend="openxla")
    first, second = (dropout(torch.ones(256, device=device)).cpu() for _ in range(2))
    assert set(first.tolist()) == {0, 1.25}
    assert not torch.equal(first, second)


def test_exponential_draws_of_two_sizes_are_two_programs(device):
    torch_xla.sync()  # of what other tests left
    for size in (4096, 6):
        draws = torch.empty(size, device=device).exponential_()
        torch_xla.sync()
        assert (draws + 1).cpu().shape == (size,)


def test_exponential_draws_reach_both_tails(device):
    """The smallest decide `multinomial` over a large vocabulary."""
    torch.manual_seed(0)
    draws = torch.empty(2**21, device=device).exponential_().cpu()
    assert 0 < draws.min() < 5e-6
    assert 12 < draws.max() < 20


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
def test_bernoulli_fills_integers(device, dtype):
    draws = torch.empty(4096, dtype=dtype, device=device).bernoulli_(0.25).cpu()
    assert draws.dtype == dtype
    assert 0.2 < draws.float().mean() < 0.3
