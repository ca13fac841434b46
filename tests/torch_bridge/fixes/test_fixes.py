"""Every fix's record: its example is right with it, and wrong or on the host without it."""

import signal

import pytest

import torch_bridge
from fix_groups import each_fix
from torch_bridge._cli.checks import attempt, check, dtypes_of
from torch_bridge._cli.programs import PROGRAMS
from torch_bridge._switch import all_fixes

# A fix that another makes up for is judged with that other off.
STANDS_IN = {"binary_cross_entropy_with_logits": ["mean"], "checkpoint": ["device_module"]}
CRASHING = {"grouped_mm": signal.SIGSEGV, "computed_index": signal.SIGABRT}
SURVIVING = {name: fix for name, fix in all_fixes().items() if name not in CRASHING}


@each_fix(SURVIVING.values())
def test_the_example_needs_the_fix(fix):
    others = STANDS_IN.get(fix.name, [])
    wrong = left_device = False
    # Up to the dtype that shows the fault. tests/parity has the others.
    for dtype in dtypes_of(fix):
        with torch_bridge.enabled(skip=[fix.name, *others]):
            outcome = attempt(fix.example, dtype)
        with torch_bridge.enabled(skip=others):
            assert attempt(fix.example, dtype) == ("", False), dtype
        wrong |= bool(outcome.fault)
        left_device |= outcome.left_device
        if (wrong, left_device) == (bool(fix.fault), fix.on_host):
            break
    assert (wrong, left_device) == (bool(fix.fault), fix.on_host)


@pytest.mark.parametrize("name", CRASHING)
def test_the_example_crashes_without_the_fix(name, run_python):
    assert set(check(name, True, fixed=True)) == {("", False)}
    program = f"""
        from torch_bridge._cli.checks import check
        check({name!r}, False, fixed=False)
    """
    run_python(program, status=-CRASHING[name])


@pytest.mark.slow
@each_fix(all_fixes().values())
def test_the_fix_alone_is_enough(fix):
    with torch_bridge.enabled(only=fix.name):
        outcomes = {dtype: attempt(fix.example, dtype) for dtype in dtypes_of(fix, True)}
    assert outcomes == dict.fromkeys(outcomes, ("", False))


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_whole_program(name):
    assert check(name, False, fixed=True) == [("", False)]
