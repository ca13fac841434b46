"""The parity checks' own machinery: a fault must not slip through it, nor stop a run."""

import functools
import math

import pytest
import torch

import torch_bridge
from torch_bridge._graph.host import on_host

from .agreement import difference
from .cells import Trial
from .expectations import Expectations, KnownFault
from .judge import judge
from .refusals import refusable
from .report import figures
from .results import Result, Verdict

MATCH = Verdict("match", {}, [])
WRONG = Verdict("wrong", {"nan": "wrong: output 0[0] is 0.0, CPU nan"}, [])


def surprises(expected, verdict):
    return any(expected.surprises(Result("sweep", "sort", "int8", "ours", 0, verdict)))


@pytest.mark.parametrize(
    ("got", "answers", "same"),
    [
        ([1.0005], [[1.0]], True),
        ([1.01], [[1.0]], False),
        ([math.nan, math.inf], [[math.nan, math.inf]], True),
        ([0.0], [[math.nan]], False),
        ([3.4e38], [[math.inf]], False),
        ([2**53 + 1], [[2**53]], False),
        ([1], [[1.0]], False),
        ([[1.0]], [[1.0]], False),
        ([1.0, 4.0], [[1.0, 2.0], [3.0, 4.0]], True),
    ],
)
def test_what_counts_as_the_cpus_result(got, answers, same):
    found = difference([torch.tensor(got)], [[torch.tensor(a)] for a in answers], torch.float32)
    assert (found is None) == same


@pytest.mark.parametrize(
    ("program", "status", "fallbacks"),
    [
        (lambda x: x + 1, "match", []),
        (lambda x: x + x.is_xla, "wrong", []),
        (lambda x: x.numpy().size, "raises", []),
        (lambda x: refusable(x.view, 5), "untried", []),
        (torch.lgamma, "match", ["aten::lgamma"]),
        (lambda x: on_host("linalg_inv_ex", x.diag())[0], "match", ["xla_ops::on_host"]),
    ],
)
def test_verdicts(program, status, fallbacks):
    run = functools.partial(lambda place: program(place(torch.ones(2))))
    with torch_bridge.enabled(only=[]):
        verdict = judge([Trial("plain", torch.float32, run)])
    assert (verdict.status, verdict.fallbacks) == (status, fallbacks)


@pytest.mark.parametrize(
    ("seeds", "verdict", "surprising"),
    [
        ("all", WRONG, False),
        ("all", MATCH, True),
        ("all", Verdict("aborts", {}, []), True),
        ("1,2", WRONG, True),
        ("1,2", MATCH, False),
        ("0,2", WRONG, False),
        ("0,2", MATCH, True),
    ],
)
def test_known_faults_are_strict(seeds, verdict, surprising):
    expected = Expectations([KnownFault.parse(f"sort\tint8\t{seeds}\tA reason.")], {})
    assert surprises(expected, verdict) == surprising


def test_a_known_fault_needs_a_reason():
    with pytest.raises(ValueError, match="reason"):
        KnownFault.parse("sort\tint8\tall\t")


def test_a_bound_op_may_leave_the_device_only_with_a_note():
    def allowed(expected, op):
        return not surprises(expected, Verdict("match", {}, [op]))

    listed = Expectations([], {"plain": "", "noted": "Of complex numbers."})
    ops = ["plain", "noted", "unlisted"]
    assert [op for op in ops if allowed(listed, op)] == ["plain", "noted"]
    assert [op for op in ops if allowed(listed.with_bound(ops), op)] == ["noted"]


def test_a_task_that_aborts_hangs_or_hoards_costs_only_itself(run_python):
    program = """
        import signal, time
        from tests.parity.workers import Batch, Limits, run_batches

        def hoard():
            try:
                return len(bytes(2**33))
            except MemoryError:
                return "refused"

        tasks = [
            lambda: signal.raise_signal(signal.SIGKILL),
            lambda: time.sleep(60),
            lambda: sum(range(10**12)),
            hoard,
            lambda: "done",
        ]
        for _, outcome in run_batches([Batch(int, tasks)], 1, Limits(0.1, 3, 2**32)):
            print(str(outcome).split()[-1])
    """
    assert run_python(program).stdout.split() == ["-9", "-14", "-27", "refused", "done"]


@pytest.mark.slow
def test_the_command_prints_ours_beside_stock(run_python):
    arguments = ["-m", "tests.parity", "sweep", "--ops", "floor_divide", "--columns", "int64"]
    table = run_python([*arguments, "--out", "run.jsonl"]).stdout
    assert "| `sweep` | 0 | 1 of 1 | 0 of 1 |" in table
    assert run_python([*arguments, "--saved", "run.jsonl"]).stdout == table


def test_later_results_amend_earlier_ones(run_python, tmp_path):
    def save(name, **verdicts):
        results = [Result("models", "bert", "train", side, 0, v) for side, v in verdicts.items()]
        (tmp_path / name).write_text("".join(f"{result.to_json()}\n" for result in results))

    save("first", ours=WRONG, stock=WRONG)
    save("second", ours=MATCH)
    command = ["-m", "tests.parity", "--architectures", "page.md", "--saved", "first"]
    assert "bert\ttrain\t[nan] wrong" in run_python(command, status=1).stdout
    run_python([*command, "second"])
    assert "| `bert` | nan differ | matches |" in (tmp_path / "page.md").read_text()


def test_the_figures_group_models_by_cause_and_show_a_side_that_is_incomplete():
    untied = {"tied weights": "wrong: returned 3, CPU 2", "loss and gradients": "wrong: output 1"}
    verdicts = {
        "a": Verdict("wrong", untied, []),
        "b": Verdict("raises", {"loss and gradients": "raises: got -63"}, []),
        "c": Verdict("raises", {"loss and gradients": "raises: got -4095"}, []),
        "d": MATCH,
    }
    stock = [Result("models", name, "train", "stock", 0, v) for name, v in verdicts.items()]
    text = figures([*stock, Result("models", "a", "train", "ours", 0, MATCH)])
    assert "| `models` | 0 | 1 of 1 | 1 of 4 |" in text
    assert "only one side ran: 3." in text
    assert text.splitlines()[-2:] == [
        "| stock | 0 | raises: got N | 2 | `b`, `c` |",
        "| stock | 0 | tied weights differ | 1 | `a` |",
    ]
