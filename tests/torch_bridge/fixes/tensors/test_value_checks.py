"""Bad indices, labels and divisors are reported, and the checks cost no compile or execution."""

import concurrent.futures
import contextlib
import functools
import gc
import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F
import torch_xla
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_xla.experimental.fori_loop import fori_loop
from torch_xla.experimental.scan import scan

import torch_bridge
from counters import count
from torch_bridge._graph import spans
from torch_bridge._runtime import nodes

pytestmark = pytest.mark.usefixtures("fixes")

# Each takes a 3 x 4 tensor and two indices for its 4 columns.
INDEXING = {
    "embedding": lambda x, i: F.embedding(i, x.t(), padding_idx=1),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x.t()),
    "gather": lambda x, i: x.gather(-1, i[None]),
    "index": lambda x, i: x[:, i],
    "index_add": lambda x, i: x.index_add(1, i, x[:, :2]),
    "index_copy": lambda x, i: x.clone().index_copy_(1, i, x[:, :2]),
    "index_fill": lambda x, i: x.index_fill(1, i, 2.0),
    "index_put": lambda x, i: x[0].clone().index_put_((i,), x[1, :2]),
    "index_reduce": lambda x, i: x.index_reduce(1, i, x[:, :2], "amax"),
    "index_select": lambda x, i: x.index_select(1, i),
    "nll_loss": lambda x, i: F.cross_entropy(x[:2], i),
    "nll_loss2d": lambda x, i: F.cross_entropy(x[:2, :, None, None], i[:, None, None]),
    "put": lambda x, i: x[0].put(i, x[1, :2]),
    "scatter": lambda x, i: x.scatter(1, i[None], 2.0),
    "scatter_add": lambda x, i: x.scatter_add(1, i[None], x),
    "scatter_reduce": lambda x, i: x.scatter_reduce(1, i[None], x, "amax"),
    "take": lambda x, i: x[0].take(i),
}
DIVISIONS = {
    "div": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "floor_divide": lambda a, b: a // b,
    "fmod": torch.fmod,
    "remainder": lambda a, b: a % b,
}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
_widths = itertools.count(5)


@contextlib.contextmanager
def reports():
    """The list gets the fix's warnings as the block ends."""
    found = []
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        yield found
    found += [w for w in seen if "The CPU raises here" in str(w.message)]


def on(device, *values):
    return torch.tensor(values).to(device)


def ramp(device):
    return torch.arange(12.0).reshape(3, 4).to(device)


def assert_as_on_cpu(name, run, device):
    try:
        want = run("cpu")
    except (IndexError, RuntimeError) as error:
        with pytest.raises(type(error), match=f"{name} at {__file__}:"):
            run(device).cpu()
    else:
        torch.testing.assert_close(run(device).cpu(), want)


@pytest.fixture
def strict(fixes):
    with torch_bridge.enabled(strict=True):
        yield


@pytest.mark.usefixtures("strict")
@pytest.mark.parametrize("name", INDEXING)
def test_strict_raises_where_the_cpu_does(name, device):
    for index in (4, 3, -1, -4, -5):
        assert_as_on_cpu(name, lambda d, i=index: INDEXING[name](ramp(d), on(d, 1, i)), device)


@pytest.mark.usefixtures("strict")
@pytest.mark.parametrize("name", DIVISIONS)
def test_only_an_integer_divisor_of_zero_raises(name, device):
    divide = DIVISIONS[name]
    for a, b in [(7, 0), (7, -2), (7, 2**32), (7.0, 0), (7, 0.0)]:
        for divisor in lambda d, b=b: on(d, 1, b), lambda _, b=b: b:
            if float in (type(a), type(b)):
                assert not divide(on(device, a, a), divisor(device)).cpu()[1].isfinite()
            else:
                assert_as_on_cpu(name, lambda d, a=a, b=divisor: divide(on(d, a, a), b(d)), device)


@pytest.mark.usefixtures("strict")
@pytest.mark.parametrize(
    ("name", "run"),
    [
        ("index", lambda d: ramp(d)[torch.tensor([3])]),
        ("index", lambda d: ramp(d)[[0, 1], [0, 4]]),
        ("index", lambda d: ramp(d)[:, on(d, -5).int()]),
        ("index", lambda d: ramp(d)[on(d, 2**32)]),
        ("index", lambda d: ramp(d)[ramp(d)[:, 3].sort().indices + 1]),
        ("index", lambda d: ramp(d)[on(d, 9), on(d, 0)[:0]]),
        ("index_select", lambda d: ramp(d)[0, 0].index_select(0, on(d, 1)[0])),
        ("nll_loss", lambda d: F.nll_loss(ramp(d), on(d, 0, -100, 3))),
        ("nll_loss", lambda d: F.nll_loss(ramp(d), on(d, 0, 255, 3), ignore_index=255)),
        ("nll_loss", lambda d: F.nll_loss(ramp(d), on(d, 0, -100, 3), ignore_index=255)),
        ("nll_loss", lambda d: F.nll_loss(ramp(d), on(d, 0, 1, 3).byte())),
        ("nll_loss", lambda d: F.nll_loss(ramp(d)[0], on(d, 4)[0])),
        ("remainder", lambda d: 5 % on(d, 0, 1).to(torch.uint8)),
        ("remainder", lambda d: on(d, 1)[:0] % on(d, 0)),
        ("div", lambda d: torch.div(on(d, 1), on(d, 0), rounding_mode=None)),
    ],
)
def test_odd_operands(name, run, device):
    assert_as_on_cpu(name, run, device)


def test_numbers_divide_with_no_other_fix_on(device):
    with torch_bridge.enabled(only="value_checks"):
        for divide in DIVISIONS.values():
            assert divide(on(device, 7), 2).item() == divide(torch.tensor(7), 2)


@pytest.mark.parametrize("read", [torch.Tensor.cpu, torch.Tensor.item, torch.Tensor.tolist, repr])
@pytest.mark.parametrize("syncs", [0, 2])
def test_each_place_warns_once_by_the_next_read_back(read, syncs, device):
    def lookups(bad):
        first = F.embedding(on(device, 1, bad), x)
        second = F.embedding(on(device, 1, 2), x)
        third = F.embedding(on(device, 1, -bad), x)
        total = (first + second + third).sum()
        for _ in range(syncs):
            torch_xla.sync()
        read(total)

    x, line = ramp(device), lookups.__code__.co_firstlineno
    with reports() as found:
        lookups(3)
    assert [(w.filename, w.lineno) for w in found] == [(__file__, line + 1), (__file__, line + 3)]
    assert "got the index -3, which is out of range [0, 2]" in str(found[1].message)
    with reports() as found:
        lookups(7)
    assert not found


@pytest.mark.usefixtures("strict")
def test_one_call_raises_once(device):
    total = ramp(device)[on(device, 3)].sum()
    with pytest.raises(IndexError):
        total.item()
    torch_xla.sync()
    total.cpu()


def test_a_write_in_place_is_reported_when_its_target_is_read(device):
    x = ramp(device)
    with reports() as found:
        x[on(device, 3)] = 1.0
        torch_xla.sync()
        x.cpu()
    assert len(found) == 1


def test_reading_an_earlier_step_does_not_wait_for_a_later_one(device):
    x, results = ramp(device), []
    for index in (0, 3):
        results.append(x[on(device, index)])
        torch_xla.sync()
    for result, expected in zip(results, [0, 1], strict=True):
        with reports() as found:
            result.cpu()
        assert len(found) == expected


def train(device, read, reads_first, steps=14):
    """The compiles and the executions after each step, of a model that none has compiled."""
    model = nn.Sequential(nn.Embedding(4, width := next(_widths)), nn.Linear(width, 3)).to(device)
    optimizer, counts = torch.optim.SGD(model.parameters(), 0.1), []
    torch_xla.sync()
    before = count("CompileTime"), count("ExecuteTime")
    for step in range(steps):
        if step % 3 == 1:
            model(on(device, 0, 9))  # dropped
        loss = F.cross_entropy(model(on(device, 0, step % 6)), on(device, 1, step % 4))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 2 and reads_first:
            read(loss)
        torch_xla.sync()
        if step % 10 == 2 and not reads_first:
            read(loss)
        counts.append((count("CompileTime") - before[0], count("ExecuteTime") - before[1]))
    return counts


@pytest.mark.parametrize(
    ("read", "reads_first"),
    [(torch.Tensor.item, True), slow(torch.Tensor.cpu, True), slow(torch.Tensor.item, False)],
)
def test_no_more_compiles_or_executions(read, reads_first, device):
    with torch_bridge.enabled(skip="value_checks"):
        without = train(device, read, reads_first)
    with reports() as found:
        assert train(device, read, reads_first) == without
    assert len(found) == 2


def test_a_dropped_result_is_not_computed(device):
    x, index = ramp(device), on(device, 5)
    torch_xla.sync()
    before = count("ExecuteTime")
    with reports() as found:
        x[index + 1]
        torch_xla.sync()
        x.cpu()
    assert (found, count("ExecuteTime")) == ([], before)


@pytest.mark.parametrize(
    ("use", "most"), [(lambda _: None, spans._FIRST_SWEEP + 2), (torch.Tensor.item, 1)]
)
def test_a_loop_with_no_sync_holds_on_to_little(use, most, device):
    x, index = ramp(device), on(device, 1)
    gc.collect()
    torch_xla.sync()
    before = len(nodes.unsynced(device).ids)
    for _ in range(100):
        use(x[index + 1].sum())
        assert len(nodes.unsynced(device).ids) <= before + most


def test_a_result_that_is_kept_is_checked_however_late_it_is_read(device):
    x = ramp(device)
    kept = x[on(device, 3)]
    with reports() as found:
        for _ in range(40):
            x[on(device, 1)].sum().item()
    assert not found
    with reports() as found:
        kept.cpu()
    assert len(found) == 1


def test_a_run_that_never_reads_back_is_reported_all_the_same(device):
    x = ramp(device)
    with reports() as found:
        for step in range(spans._MAX_UNREAD + 1):
            _kept = x[on(device, 1 if step else 3)]
            torch_xla.sync()
    assert len(found) == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_reports_the_forward_pass(reentrant, device):
    def lookup(x, index):
        return x.index_select(0, index).sin()

    for index in (2, 3):
        x = ramp(device).requires_grad_()
        with reports() as found:
            loss = checkpoint(lookup, x, on(device, index), use_reentrant=reentrant).sum()
            loss.backward()
            torch_xla.sync()
            x.grad.cpu()
        assert [w.lineno for w in found] == [lookup.__code__.co_firstlineno + 1] * (index - 2)


@pytest.mark.usefixtures("strict")
@pytest.mark.parametrize("name", ["nll_loss", "nll_loss2d", "gather", "index", "take"])
def test_a_gradient_is_checked_though_the_loss_is_dropped(name, device):
    def gradient(d, index):
        x = ramp(d).requires_grad_()
        return torch.autograd.grad(INDEXING[name](x, on(d, 1, index)).sum(), x)[0]

    for index in (4, -1, 3):
        assert_as_on_cpu(name, functools.partial(gradient, index=index), device)


@pytest.mark.usefixtures("strict")
def test_func_transforms(device):
    def per_example(d, label):
        gradient = torch.func.grad_and_value(lambda x, y: F.cross_entropy(x, y, reduction="sum"))
        return torch.column_stack(torch.func.vmap(gradient)(ramp(d), on(d, 0, label, 3)))

    for label in (1, -100, 4):
        assert_as_on_cpu("gather", lambda d, label=label: per_example(d, label), device)


@pytest.mark.usefixtures("strict")
def test_a_fixs_own_calls_are_not_checked(device):
    program = {"__name__": "torch_bridge._fixes.new", "x": ramp(device), "i": on(device, 3)}
    eval("x.index_select(0, i)", program).cpu()
    with pytest.raises(IndexError):
        eval("x.index_select(0, i)", program | {"__name__": "theirs"}).cpu()


def compiled(x, index):
    torch.compiler.reset()
    step = torch.compile(lambda x, i: x[i] * 2, backend="openxla")
    return step(x, index) + step(x, index)


def scanned(x, index):
    return scan(lambda total, row: (total + row[row.long() % 4], total + 1), x[0], x + index)[0]


def looped(x, index):
    start, stop = on(x.device, 0, 2)
    return fori_loop(start, stop, lambda v: v + v[index // (index - 1)], x)[1]


def eagerly(x, index):
    with torch_xla.experimental.eager_mode_context(True):
        return x[index]


@pytest.mark.parametrize("run", [compiled, scanned, looped, eagerly])
def test_other_modes_run_as_without_the_checks_and_lose_no_report(run, device):
    def outcome():
        x = ramp(device)
        bad = x[on(device, 3)]
        before = count("ExecuteTime")
        result = run(x, on(device, 2)).tolist()
        bad.cpu()
        return result, count("ExecuteTime") - before

    gc.collect()
    torch_xla.sync()
    with torch_bridge.enabled(skip="value_checks"):
        want = outcome()
    with reports() as found:
        assert outcome() == want
    assert [w.lineno for w in found] == [outcome.__code__.co_firstlineno + 2]


@pytest.mark.slow
def test_an_export_holds_no_check(device):
    from torch_xla.stablehlo import exported_program_to_stablehlo

    program = torch.export.export(nn.Embedding(3, 4), (torch.tensor([1, 2]),))
    text = exported_program_to_stablehlo(program).get_stablehlo_text()
    with torch_bridge.enabled(skip="value_checks"):
        assert text == exported_program_to_stablehlo(program).get_stablehlo_text()


def test_another_thread_may_read_back(device):
    result = ramp(device)[on(device, 3)]
    torch_xla.sync()
    with reports() as found, concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(result.cpu).result()
    assert len(found) == 1


@pytest.mark.slow
def test_each_replica_hears_of_its_own_values(run_python):
    program = """
        import torch, torch_bridge, torch_xla

        def replica(number):
            x, raised = torch.ones(3).to(torch_xla.device()), []
            for step in range(30):
                y = x[torch.tensor([3 if step == 10 + number else 0]).to(x.device)]
                torch_xla.sync()
                try:
                    y.item()
                except IndexError:
                    raised.append(step)
            print(f"{number}:{raised}\\n", end="")

        torch_bridge.enable(strict=True)
        if __name__ == "__main__":
            torch_xla.launch(replica)
    """
    assert sorted(run_python(program, CPU_NUM_DEVICES="2").stdout.split()) == ["0:[10]", "1:[11]"]


@pytest.mark.slow
def test_spmd_is_left_alone(run_python):
    program = """
        import torch, torch_bridge, torch_xla
        import torch_xla.distributed.spmd as spmd

        torch_bridge.enable(only="value_checks", strict=True)
        torch_xla.runtime.use_spmd()
        index = torch.tensor([0, 1, 2, 3]).to(torch_xla.device())
        spmd.mark_sharding(index, spmd.get_1d_mesh("rows"), ("rows",))
        y = torch.nn.functional.embedding(index, torch.ones(3, 2).to(index.device))
        assert "followed" not in torch_xla._XLAC._get_xla_tensors_text([y])
        torch_xla.sync()
        y.cpu()
    """
    run_python(program, CPU_NUM_DEVICES="2")


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [["XLA_USE_32BIT_LONG", "XLA_USE_BF16"], ["XLA_DISABLE_FUNCTIONALIZATION"]]
)
def test_under_flags(flags, run_python):
    program = """
        import torch, torch_bridge, torch_xla

        torch_bridge.enable()
        x = torch.arange(8.0).reshape(4, 2).to(torch_xla.device())
        for index in (3, 4):
            y = torch.nn.functional.embedding(torch.tensor([index]).to(x.device), x)
            torch_xla.sync()
            print(y.tolist())
    """
    done = run_python(program, **dict.fromkeys(flags, "1"))
    assert done.stdout.splitlines()[-2] == "[[6.0, 7.0]]"
    assert done.stderr.count("got the index") == done.stderr.count("got the index 4") == 1
