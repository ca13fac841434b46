"""libtpu is not in this environment, so these compile for the CPU. `.ci/tpu-check` has libtpu."""

import json
import os

import jax
import jax.numpy as jnp
import pytest

import stablehlo
from stablehlo.__main__ import main
from stablehlo._tpu_check.check import Case, Check, op_cases
from stablehlo._tpu_check.compiler import compile_for_device, count_kernels

X = jax.ShapeDtypeStruct((64, 64), "float32")


def on_cpu(module, chip):
    return compile_for_device(module, jax.devices("cpu")[0])


def run(capsys, rows, *, max_seconds=1000, allowed=()):
    passed = Check(on_cpu, ["cpu"], max_seconds, allowed).run(iter(rows))
    return passed, capsys.readouterr().out


def test_an_elementwise_op_is_one_kernel_one_read_and_one_write():
    compiled = on_cpu(stablehlo.lower(lambda x: jnp.where(x > 0, x, 2.0), X), "cpu")
    assert (compiled.kernels, compiled.temporary_bytes) == (1, 0)
    assert compiled.bytes_accessed == 2 * 64 * 64 * 4


def test_scalars_and_the_halves_of_64_bit_arrays_are_not_kernels():
    hlo = """
%fused (p: u32[8]) -> u32[8] {
  ROOT %not = u32[8]{0} not(%p)
}
ENTRY %main (x: s64[8], y: f32[]) -> s64[8] {
  %x = s64[8]{0:T(128)} parameter(0)
  %nan = pred[]{:T(512)S(6)} compare(%y, %y), direction=NE
  %low = u32[8]{0:T(128)} custom-call(%x), custom_call_target="X64SplitLow"
  %both = (u32[8]{0:T(8,128)S(1)}, u32[8]{0:T(8,128)}) fusion(%low, %nan), kind=kLoop
  %first = u32[8]{0:T(8,128)} get-tuple-element(%both), index=0
  %again = u32[8]{0:T(8,128)} copy(%first)
  ROOT %whole = s64[8]{0:T(128)} custom-call(%first, %again), custom_call_target="X64Combine"
}
"""
    assert count_kernels(hlo) == 2


def test_ops_and_gradients_pass_and_a_refused_dtype_is_listed(capsys):
    passed, printed = run(capsys, op_cases(["nextafter", "isnan"], ["int8", "float32"], 8, True))
    rows = [line.split() for line in printed.splitlines()]
    assert passed
    assert [row[:3] for row in rows[1:4]] == [
        ["isnan", "cpu", "2/2"],
        ["nextafter", "cpu", "1/2"],
        ["nextafter", "(gradient)", "cpu"],
    ]
    assert rows[2][-1] == "int8"
    assert printed.endswith("4 compiled, 1 refused by the op; 0 problems\n")


def test_each_kind_of_problem_is_named_and_fails(capsys):
    unknown = stablehlo.lower(jax.ffi.ffi_call("no_such_target", X), X)
    two_passes = stablehlo.lower(lambda x: jnp.sort(x) + 1, X)
    for case, options, problem in [
        (Case("float32", unknown), {}, "REJECTED op float32 on cpu"),
        (Case("float32", two_passes, elementwise=True), {}, "UNFUSED op float32 on cpu"),
        (Case("float32", two_passes), {"max_seconds": 0}, "SLOW op float32 on cpu"),
        (Case("float32", KeyError("x")), {}, "FAILED op float32 on cpu: KeyError"),
    ]:
        passed, printed = run(capsys, [("op", [case])], **options)
        assert not passed
        assert problem in printed
    passed, printed = run(capsys, [("op", [Case("float32", unknown)])], allowed=["op:float32"])
    assert passed
    assert "1 rejected as allowed (op float32)" in printed


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "libtpu, the TPU compiler, is not installed"),
        ("rellu", "did you mean relu"),
        ("--size 0", "at least 4 rows"),
        ("--chips v9", "invalid choice"),
        ("--max-seconds 0", "at least 1"),
        ("--modules missing.mlir", "No such file"),
        ("relu --modules missing.mlir", "takes the place of OP"),
    ],
)
def test_the_command_names_what_is_wrong(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", *words.split()])
    assert message in capsys.readouterr().err


def test_the_offline_settings_are_in_place_when_jax_asks_for_the_library(
    tmp_path, monkeypatch, capsys
):
    # This package has libtpu's name, and no library.
    (tmp_path / "libtpu-0.dist-info").mkdir()
    (tmp_path / "libtpu-0.dist-info/METADATA").write_text("Name: libtpu\nVersion: 0\n")
    (tmp_path / "libtpu.py").write_text(
        "import json, os, pathlib\n"
        "def get_library_path():\n"
        "    pathlib.Path(__file__).with_name('seen').write_text(json.dumps(dict(os.environ)))\n"
        "    return __file__ + '.missing'\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--mine")
    before = dict(os.environ)
    with pytest.raises(SystemExit, match="2"):
        main(["check", "relu", "--dtypes", "float32"])
    assert "cannot load libtpu 0" in capsys.readouterr().err
    expected = {
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": "v5litepod-4",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "JAX_PLATFORMS": "cpu",
        "LIBTPU_INIT_ARGS": "--install_signal_handlers=false --mine",
    }
    seen = json.loads((tmp_path / "seen").read_text())
    assert {name: seen.get(name) for name in expected} == expected
    assert dict(os.environ) == before
