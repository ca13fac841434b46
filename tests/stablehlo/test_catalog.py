import jax
import numpy as np
import pytest

import stablehlo
import xla_ops
from stablehlo._tpu_check.catalog import examples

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
    mixes = any(op in module.text for op in ("reduce", "sort", "gather", "scatter", "slice"))
    assert example.elementwise == (not mixes)


def test_the_largest_array_has_about_the_size_asked_for():
    for key, example in examples((4096, 2048), "bfloat16").items():
        if key not in ("cdist", "pdist"):  # there it is the matrix of distances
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
