import gc
import hashlib
import shutil
import weakref
from pathlib import Path

import jax
import pytest

import stablehlo
import xla_ops
from stablehlo import _lowering

X = jax.ShapeDtypeStruct((2, 3), "float64")


def test_a_repeated_call_is_cached_by_shape_dtype_and_platform():
    module = stablehlo.lower(xla_ops.nan_to_num, X)
    assert stablehlo.lower(xla_ops.nan_to_num, jax.ShapeDtypeStruct((2, 3), "float64")) is module
    assert stablehlo.lower(xla_ops.nan_to_num, X, platform="tpu") != module
    assert stablehlo.lower(xla_ops.nan_to_num, X.update(shape=(3,))) != module
    assert stablehlo.lower(xla_ops.nan_to_num, X.update(dtype="int64")) != module


def test_the_cache_is_bounded_and_lets_go_of_old_functions():
    def first(x):
        return x

    stablehlo.lower(first, X)
    reference = weakref.ref(first)
    del first
    for _ in range(1024):
        stablehlo.lower(lambda: None)
    gc.collect()
    assert _lowering._lower.cache_info().currsize == 1024
    assert reference() is None


def test_another_folder_and_process_give_the_same_bytes(run_python, tmp_path):
    for package in (stablehlo, xla_ops):
        shutil.copytree(Path(package.__file__).parent, tmp_path / package.__name__)
    program = """
        import hashlib, jax, os, stablehlo, xla_ops
        assert xla_ops.__file__.startswith(os.getcwd())
        module = stablehlo.lower(xla_ops.sort, jax.ShapeDtypeStruct((2, 3), "float64"))
        print(hashlib.sha256(module.hlo).hexdigest())
    """
    assert stablehlo.lower(xla_ops.relu, X).hlo  # unlike the other process, not the first module
    printed = run_python(program, PYTHONHASHSEED="7").stdout.strip()
    assert printed == hashlib.sha256(stablehlo.lower(xla_ops.sort, X).hlo).hexdigest()


def test_no_backend_starts_no_setting_changes_and_torch_is_not_imported(run_python):
    run_python("""
        import os, sys, jax
        from jax._src import xla_bridge
        before = dict(jax.config.values), dict(os.environ)
        import stablehlo, stablehlo.__main__
        x = jax.ShapeDtypeStruct((2, 3), "float64")
        for platform in ("cpu", "tpu"):
            module = stablehlo.load(stablehlo.export("sort", x, platform=platform, portable=True))
            assert stablehlo.lower(module.inline, x, platform=platform).hlo
        assert not xla_bridge.backends_are_initialized()
        assert (dict(jax.config.values), dict(os.environ)) == before
        assert not {"torch", "torch_xla"} & set(sys.modules)
    """)


def test_the_callers_settings_do_not_reach_the_module():
    inputs = X, jax.ShapeDtypeStruct((3,), "int32")
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        module = stablehlo.lower(lambda x, y: x + y, *inputs)
        assert jax.config.jax_numpy_rank_promotion == "raise"
    assert module.outputs == X
    assert not jax.config.jax_enable_x64


def test_disable_jit_does_not_reach_the_module():
    expected = stablehlo.lower(lambda x: xla_ops.kthvalue(x, 2), X.update(dtype="float32"))
    with jax.disable_jit():
        module = stablehlo.lower(lambda x: xla_ops.kthvalue(x, 2), X.update(dtype="float32"))
    assert module == expected


def test_bad_arguments():
    with pytest.raises(ValueError, match="unknown platform 'gpu'"):
        stablehlo.lower(xla_ops.relu, X, platform="gpu")
    with pytest.raises(TypeError, match=r"functools\.partial"):
        stablehlo.lower(xla_ops.amax, X, 1)
