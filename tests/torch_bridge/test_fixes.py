"""Every fix's record: its example is right with it, and wrong or on the host without it."""

import pytest

import torch_bridge
from torch_bridge._cli.doctor import attempt, first_difference, results_of, usual_dtypes
from torch_bridge._dispatch.examples import edge_values
from torch_bridge._switch import all_fixes

# A fix that another makes up for is judged with that other off.
STANDS_IN = {"binary_cross_entropy_with_logits": ["mean"]}


def on_cpu(fix):
    """Inputs for the example, each with the CPU's results."""
    for x in map(edge_values, usual_dtypes(fix)):
        yield x, results_of(fix.example, x.clone())


@pytest.mark.parametrize("fix", all_fixes().values(), ids=list(all_fixes()))
def test_the_example_needs_the_fix(fix):
    others = STANDS_IN.get(fix.name, [])
    with torch_bridge.enabled(skip=others):
        for x, cpu in on_cpu(fix):
            results, left_device = attempt(fix.example, x)
            assert first_difference(results, cpu) is None, (x.dtype, results, cpu)
            assert not left_device, x.dtype

    wrong = left_device = False
    with torch_bridge.enabled(skip=[fix.name, *others]):
        for x, cpu in on_cpu(fix):
            outcome = attempt(fix.example, x)
            wrong |= first_difference(outcome.results, cpu) is not None
            left_device |= outcome.left_device
            if (wrong, left_device) == (bool(fix.fault), fix.on_host):
                break
    assert (wrong, left_device) == (bool(fix.fault), fix.on_host)
