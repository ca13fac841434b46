"""Each check passes, and fails on a planted fault. The checks need a process of their own."""

import jax
import jax.numpy as jnp
import pytest

import stablehlo
import torch_bridge
from torch_bridge._runtime import xla

from .census import moved_one_by_one, ops_and_dtypes
from .vocabulary import entries, objections, vouches_for


@pytest.mark.slow
@pytest.mark.parametrize("check", ["bindings", "gathers", "growth", "rough_chip"])
def test_passes(check, run_python):
    print(run_python(["-m", f"tests.tpu.{check}"]).stdout)


@pytest.mark.slow
def test_a_fault_that_only_a_tpu_would_get_is_found(run_python):
    program = """
        import sys
        from tests.tpu import bindings
        from xla_ops import _division

        _division._fmod_by_long_division = lambda x, y: x
        sys.argv[1:] = ["remainder"]
        sys.exit(bindings.main())
    """
    assert "remainder, torch.float32: gives" in run_python(program, status=1).stdout


@pytest.mark.slow
def test_a_scatter_that_compares_without_bound_is_found(run_python):
    program = """
        import sys
        from tests.tpu import growth
        from xla_ops import _scatter

        _scatter._MOST_COMPARISONS = 10**9
        sys.argv[1:] = ["top-p"]
        sys.exit(growth.main())
    """
    assert "| over 64 |" in run_python(program, status=1).stdout


def lowered(fn, dtype):
    return stablehlo.lower(fn, jax.ShapeDtypeStruct((4, 4), dtype), platform="tpu").text


@pytest.mark.parametrize(
    ("fn", "dtype", "objection"),
    [
        (jnp.signbit, "float64", "bitcast_convert of f64 is rejected"),
        (lambda x: x @ x, "int64", "dot_general of i64 is rejected"),
        (jnp.negative, "complex128", "negate of complex<f64> is rejected"),
        (jax.lax.population_count, "int8", "popcnt of i8 is not in accepted.tsv"),
    ],
)
def test_a_rejected_or_unseen_op_is_found(fn, dtype, objection):
    assert objection in " ".join(objections(ops_and_dtypes(lowered(fn, dtype))))


def test_a_source_for_any_dtype_vouches_for_no_emulated_one():
    assert [(op, dtype) for op, dtype, source in entries() if not vouches_for(source, dtype)] == []
    path = "torch_xla/csrc/elementwise.cpp"
    assert not any(vouches_for(path, dtype) for dtype in ("f64", "i64", "complex<f64>"))


@pytest.mark.parametrize(
    ("fn", "count"),
    [
        (lambda x: x[x[0]], 0),
        (lambda x: x[:, x[0]], 16),
        (lambda x: x.at[x[0]].add(x), 0),
        (lambda x: x.at[x[0], x[1]].add(1), 4),
    ],
)
def test_single_elements_are_counted_and_rows_are_not(fn, count):
    assert moved_one_by_one(lowered(fn, "int32")) == count


@pytest.mark.parametrize("start", [torch_bridge.enable, lambda: torch_bridge.jax_op(jnp.sin)])
def test_a_chip_that_jax_has_taken_is_named(start, monkeypatch):
    monkeypatch.setattr(xla, "platform", lambda: "tpu")
    monkeypatch.setattr(xla, "is_started", lambda: False)
    monkeypatch.setattr(xla, "started_backends", lambda: ["cpu", "tpu"])
    with pytest.raises(RuntimeError, match="JAX has taken the TPU"):
        start()
