"""Every fix's example under autocast and under XLA_USE_BF16."""

import types
from pathlib import Path

import pytest
import torch

import narrow_modes
from fix_groups import marks_of
from narrow_modes import harm_by, in_autocast
from torch_bridge._switch import active_fixes, all_fixes

# These compute with ops that autocast would cast. The others are checked with the slow tests.
QUICK = ["grouped_mm", "addbmm", "einsum"]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK else [pytest.mark.slow, *marks_of(fix)])
        for name, fix in all_fixes().items()
    ],
)
def test_under_autocast(name):
    assert harm_by(all_fixes()[name], in_autocast) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        name
        for name, fix in all_fixes().items()
        if torch.bfloat16 in fix.dtypes and any(b.key == "AutogradXLA" for b in fix.bindings)
    ],
)
def test_autocast_widens_nothing_inside_a_rule_for_autograd(name):
    assert harm_by(all_fixes()[name], in_autocast, torch.bfloat16) is None


@pytest.mark.slow
def test_under_xla_use_bf16(run_python):
    program = f"""
        import os, sys
        os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
        import torch, torch_xla
        sys.path.append({str(Path(narrow_modes.__file__).parent)!r})
        from fix_groups import library_fixes, torch_fixes
        from narrow_modes import harm_by

        assert (torch.tensor([256.0]).to(torch_xla.device()) + 1).item() == 256
        fixes = torch_fixes() | library_fixes()
        found = {{name: harm for name, fix in fixes.items() if (harm := harm_by(fix))}}
        assert not found, found
    """
    run_python(program, XLA_USE_BF16="1")


@pytest.mark.parametrize(
    "spoil", [lambda x: x * 1.1, lambda x: x * torch.nan, torch.Tensor.double, lambda x: x[9]]
)
def test_planted_harm_is_found(spoil):
    def example(x):
        return spoil(x[3]) if x.is_xla and active_fixes() else x[3]

    assert harm_by(types.SimpleNamespace(name="", dtypes=[torch.float32], example=example))
