"""The part of the parity checks that covers the bound ops. A new binding needs no row here."""

import functools
import zlib

import pytest

import torch_bridge
from fix_groups import torch_fixes
from torch_bridge._switch import all_fixes

from .expectations import recorded
from .judge import judge
from .results import Result

SEED = 0
MOST_OPERATORS = 5
# Fixes that no operator of the sweep or the wide check reaches, and that have tests of their own.
NOT_IN_OPINFO = """antialias arange as_strided bernoulli conv_tbc ctc_loss exponential
    fused_optimizers generator grouped_mm jvp kaiser_window multinomial native_dropout normal
    binomial cauchy dirichlet gamma geometric log_normal poisson fake_quantize
    fake_quantize_observer learnable_fake_quantize triangle_indices
    permutation_seed randperm read_back rrelu uniform weight_norm pack_padded_sequence
    compiled_copies copy_from_host eigh grad_scaler step_under_compile jit_trace"""
# Beside the sweep's columns: how many trials to take of these. Each costs a compilation.
WIDE_TRIALS = {"small": 2, "bool": 1, "complex64": 1, "linalg": 1}

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module", autouse=True)
def _fixes():
    with torch_bridge.enabled():
        yield


@pytest.fixture(scope="module")
def cells_for():
    """A fixture, so that collecting the tests does not import OpInfo."""
    from .checks import cells_of
    from .matching import operators_for

    cells = cells_of("sweep") + [cell for cell in cells_of("wide") if cell.column in WIDE_TRIALS]

    def find(fix):
        names = sorted(operators_for(fix))[:MOST_OPERATORS]
        return [cell for cell in cells if cell.op in names and cell.column in columns(fix, cell.op)]

    return find


def columns(fix, operator):
    """Each costs a compilation, so the operators take turns at the narrow dtypes."""
    turn = zlib.crc32(operator.encode())
    narrow = ("float16", "bfloat16")[turn % 2], ("int64", "int32", "int8", "uint8")[turn // 2 % 4]
    if len(fix.dtypes) <= 2:
        own = [str(dtype).removeprefix("torch.") for dtype in fix.dtypes]
        return {"grad", "small", "linalg", *own}
    return {"float32", "grad", "small", "linalg", *narrow}


def first_trials(cell):
    """A sweep's cell is cut after its first sample, whose edited forms share one program."""
    from .checks.sweep import PLAIN

    for index, trial in enumerate(cell.trials(SEED)):
        next_sample = cell.check == "sweep" and index and trial.label == PLAIN
        if next_sample or index == WIDE_TRIALS.get(cell.column):
            return
        yield trial


@functools.cache
def result_of(cell):
    # A known fault may lie in any trial, and has to show.
    whole = recorded().known_fault(cell.op, cell.column, SEED)
    verdict = judge(cell.trials(SEED) if whole else first_trials(cell))
    return Result(cell.check, cell.op, cell.column, "ours", SEED, verdict)


@pytest.mark.parametrize("name", [name for name, fix in torch_fixes().items() if fix.ops])
def test_matches_the_cpu_on_the_device(name, cells_for):
    fix = all_fixes()[name]
    results = [result_of(cell) for cell in cells_for(fix)]
    assert any(result.verdict.tried for result in results) == (name not in NOT_IN_OPINFO.split())

    expected = recorded().with_bound({op.name() for op in fix.ops})
    surprises = [f"{r.op} {r.column}: {s}" for r in results for s in expected.surprises(r)]
    assert not surprises, "\n".join(surprises)
