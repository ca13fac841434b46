from typing import Literal

import jax
import numpy as np
import pytest
from jax.typing import ArrayLike

import stablehlo
import xla_ops
from stablehlo._tpu_check.catalog import examples
from stablehlo._tpu_check.check import is_elementwise

DTYPE_FUNCTIONS = {"finite_max", "finite_min", "has_infinity", "max_identity", "min_identity"}


def test_every_public_op_has_an_example():
    covered = {key.partition(":")[0] for key in examples((8, 8), "float32")}
    assert covered == set(xla_ops.__all__) - DTYPE_FUNCTIONS


@pytest.mark.parametrize("key", examples((6, 10), "float32"))
def test_an_example_lowers_for_tpu_and_says_whether_it_is_elementwise(key):
    example = examples((6, 10), "float32")[key]
    module = stablehlo.lower(example, *example.inputs, platform="tpu")
    assert [(x.shape, x.dtype) for x in example.arrays()] == [
        (x.shape, x.dtype) for x in module.inputs
    ]
    mixing = "reduce", "sort", "gather", "scatter", "slice", "dot_general"
    mixes = any(op in module.text for op in mixing)
    assert is_elementwise(module) == (not mixes)


def add_op(monkeypatch, fn):
    monkeypatch.setattr(xla_ops, fn.__name__, fn, raising=False)
    monkeypatch.setattr(xla_ops, "__all__", [*xla_ops.__all__, fn.__name__])


def test_a_new_op_gets_its_example_from_its_signature(monkeypatch):
    def new(x: ArrayLike, n: int, y: ArrayLike, eps=None, axis=0, *, mode: Literal["a", "b"]):
        return x.shape, n, y.dtype, eps, axis, mode

    add_op(monkeypatch, new)
    example = examples((6, 10), "int8")["new"]
    assert example(*example.arrays()) == ((6, 10), 2, np.int8, None, 1, "a")


def test_a_parameter_with_no_example_is_named(monkeypatch):
    def new(x: ArrayLike, equation: str): ...

    add_op(monkeypatch, new)
    with pytest.raises(TypeError, match="no example for 'equation' of new"):
        examples((6, 10), "int8")


def test_the_largest_array_has_about_the_size_asked_for():
    for key, example in examples((4096, 2048), "bfloat16").items():
        if key not in ("cdist", "nms", "pdist"):  # there it is the matrix of pairs
            assert max(np.prod(x.shape) for x in example.inputs) == 4096 * 2048, key


def test_values_are_valid_and_repeatable():
    catalog = examples((64, 8), "int16")
    _, indices, offsets = catalog["embedding_bag:max"].arrays()
    assert 0 <= indices.min() < indices.max() < 64
    assert offsets.tolist() == [0, 16, 32, 48]
    assert (np.diff(catalog["searchsorted"].arrays()[0]) >= 0).all()
    x, y = catalog["floor_divide"].arrays(seed=3)
    assert (x != y).any()
    np.testing.assert_array_equal(jax.jit(catalog["floor_divide"])(x, y), x // y)
    np.testing.assert_array_equal(catalog["floor_divide"].arrays(seed=3), [x, y])


def test_a_tiny_shape_is_refused():
    with pytest.raises(ValueError, match="at least 4 rows"):
        examples((2, 8), "float32")
