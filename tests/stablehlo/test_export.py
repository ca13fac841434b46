import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stablehlo
from stablehlo.__main__ import main

Spec = jax.ShapeDtypeStruct
X = Spec((2, 3), "float32")


def test_arrays_become_parameters_in_the_order_given():
    text = stablehlo.export(
        "nan_to_num", np.zeros(3), posinf=Spec((), "float32"), nan=Spec((), "float16"), neginf=-1.0
    )
    module = stablehlo.load(text)
    assert module.inputs == (Spec((3,), "float64"), Spec((), "float32"), Spec((), "float16"))
    assert module.outputs == (Spec((3,), "float64"),)


@pytest.mark.parametrize("dtype", [np.int8, jnp.int8, np.dtype("int8"), "int8"])
def test_a_dtype_is_a_constant(dtype):
    module = stablehlo.load(stablehlo.export("saturating_cast", X, dtype))
    assert (module.inputs, module.outputs) == ((X,), (Spec((2, 3), "int8"),))


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int64", "bfloat16", "float8_e5m2", "complex64"]
)
def test_text_and_artifact_hold_the_same_module(dtype):
    x = Spec((0, 2), dtype)
    text, artifact = stablehlo.export("triu", x), stablehlo.export("triu", x, portable=True)
    assert b"StableHLO_v" in artifact[:20]
    assert stablehlo.load(artifact) == stablehlo.load(text) == stablehlo.load(text.encode())
    assert stablehlo.load(artifact).inputs == (x,)


def test_the_text_has_no_op_of_another_dialect():
    assert "= chlo." in stablehlo.lower(jnp.nextafter, X, X).text
    assert "= chlo." not in stablehlo.export(jnp.nextafter, X, X)


def test_the_platform_decides_the_largest_float64():
    cpu, tpu = (
        stablehlo.export("nan_to_num", Spec((2,), "float64"), platform=p) for p in ("cpu", "tpu")
    )
    assert "1.7976931348623157E+308" in cpu
    assert "1.7976931348623157E+308" not in tpu


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        (("nan_to_nun", X), ValueError, "did you mean nan_to_num"),
        (("finite_max", X), ValueError, "no array function 'finite_max'"),
        (("relu", 1.0), TypeError, "at least one argument that is an array"),
        (("triu", Spec((3,), "int8")), ValueError, "triu needs at least 2 dimensions"),
    ],
)
def test_bad_arguments(args, error, message):
    with pytest.raises(error, match=message):
        stablehlo.export(*args)


def identity(kind, name="main"):
    return f"func.func @{name}(%x: {kind}) -> {kind} {{ return %x : {kind} }}"


@pytest.mark.parametrize(
    ("module", "message"),
    [
        ("", "no function @main"),
        ("model.mlir", "Unable to parse"),
        (identity("tensor<2xf32>", "other"), "no function @main"),
        ("func.func private @main(tensor<f32>) -> tensor<f32>", "no function @main"),
        (identity("tensor<?xf32>"), "fixed shape, not tensor<\\?xf32>"),
        (identity("!stablehlo.token"), "fixed shape, not !stablehlo.token"),
        (identity("tensor<2xi7>"), "element type of tensor<2xi7>"),
        (identity("tensor<f32>").replace("-> tensor<f32>", "-> tensor<i32>"), "doesn't match"),
        (b"\xff\xfe", "neither a portable artifact nor UTF-8"),
        (stablehlo.export("relu", X, portable=True)[:-9], "failed to deserialize"),
    ],
    ids=range(10),
)
def test_a_malformed_module_raises_and_prints_nothing(module, message, capfd):
    with pytest.raises(ValueError, match=f"(?s)not a valid StableHLO module.*{message}"):
        stablehlo.load(module)
    assert capfd.readouterr() == ("", "")


def calling(name, callee):
    return f"""func.func @{name}(%x: tensor<f32>) -> tensor<f32> {{
        %y = func.call @{callee}(%x) : (tensor<f32>) -> tensor<f32>
        return %y : tensor<f32>
    }}"""


@pytest.mark.parametrize(
    "module",
    [
        calling("main", "main"),
        calling("main", "a") + calling("a", "b") + calling("b", "a"),
        calling("main", "main").replace(
            "func.call @main(%x)", 'stablehlo.composite "my.op" %x {decomposition = @main}'
        ),
        calling("main", "main")
        .replace("@main(%x) :", "@target(%x) {called_computations = [@main]} :")
        .replace("func.call", "stablehlo.custom_call"),
    ],
    ids=["directly", "through others", "as a composite", "from a custom call"],
)
def test_a_module_that_calls_itself_is_refused(module):
    with pytest.raises(ValueError, match=r"calls itself: @\w+ -> @"):
        stablehlo.load(module)


def test_two_calls_of_one_function_are_no_cycle():
    module = calling("main", "a") + calling("b", "a") + identity("tensor<f32>", "a")
    assert stablehlo.load(module).outputs == (Spec((), "float32"),)


def test_a_byte_order_mark_is_passed_over():
    text = stablehlo.export("relu", X)
    marked = text.encode("utf-8-sig")
    assert stablehlo.load(marked) == stablehlo.load(marked.decode()) == stablehlo.load(text)


def test_a_path_is_not_a_module(tmp_path):
    with pytest.raises(TypeError, match="read_bytes"):
        stablehlo.load(tmp_path)


@pytest.mark.parametrize(
    ("words", "args", "kwargs"),
    [
        ("amax float32[2,3] -1 keepdims=True", (X, -1), {"keepdims": True}),
        ("nan_to_num float32[2,3] float32[] posinf=-inf", (X, Spec((), "f")), {"posinf": -np.inf}),
        ("saturating_cast float32[2,3] bfloat16", (X, jnp.bfloat16), {}),
        ("max_pool float32[2,3] [2,2]", (X, [2, 2]), {}),
        ("smooth_l1_loss float32[2,3] 0.5 reduction=none", (X, 0.5), {"reduction": "none"}),
    ],
)
def test_the_command_prints_what_the_function_returns(words, args, kwargs, capsys):
    assert main(["export", *words.split()]) == 0
    assert capsys.readouterr().out == stablehlo.export(words.split()[0], *args, **kwargs)


def test_the_command_writes_the_same_artifact_from_another_process(run_python, tmp_path):
    words = "-m stablehlo export nan_to_num float64[5] --platform tpu --portable -o op.mlirbc"
    run_python(words.split())
    expected = stablehlo.export("nan_to_num", Spec((5,), "float64"), platform="tpu", portable=True)
    assert (tmp_path / "op.mlirbc").read_bytes() == expected


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("rellu float32[2]", "did you mean relu"),
        ("relu f16[2]", "unknown dtype 'f16'"),
        ("relu float32[2x3]", "cannot read 'float32[2x3]'"),
        ("relu float32[-1]", "cannot read"),
        ("relu float32[2] slope=1", "unexpected keyword argument 'slope'"),
        ("amax axis=0 float32[2]", "follows a keyword"),
        ("amax float32[2] axis=3", "axis 3 is out of bounds"),
    ],
)
def test_the_command_names_a_mistake_and_writes_nothing(words, message, capsys, tmp_path):
    with pytest.raises(SystemExit, match="2"):
        main(["export", *words.split(), "-o", str(tmp_path / "op.mlir")])
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_the_command_prints_no_artifact(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["export", "relu", "float32[2]", "--portable"])
    assert "--output" in capsys.readouterr().err
