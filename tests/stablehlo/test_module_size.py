"""Neither a module nor the work of tracing it grows with the size of its inputs."""

import re
import tracemalloc

import jax
import pytest

import stablehlo
import xla_ops
from stablehlo._tpu_check.catalog import examples
from stablehlo._tpu_check.check import op_cases

LONG = 3_000_017
WINDOWED = {
    "adaptive_max_pool:few": lambda x: xla_ops.adaptive_max_pool(x, [3, 7]).values,
    "adaptive_max_pool:many": lambda x: xla_ops.adaptive_max_pool(x, [3, LONG // 3]).values,
    "avg_pool": lambda x: xla_ops.avg_pool(x, [3, 3], 2, 1, count_include_pad=False),
    "avg_pool:ceil": lambda x: xla_ops.avg_pool(x, [2, 2], ceil_mode=True),
    "max_pool": lambda x: xla_ops.max_pool(x, [3, 3], 2, 1).values,
    "resize_nearest": lambda x: xla_ops.resize_nearest(x, [3, LONG // 3]),
    "resize_nearest:repeats": lambda x: xla_ops.resize_nearest(x, [10, LONG * 3]),
    "resize_linear": lambda x: xla_ops.resize_linear(x, [3, LONG // 3]),
    "resize_linear:corners": lambda x: xla_ops.resize_linear(x, [5, LONG], align_corners=True),
    "resize_linear:bytes": lambda x: xla_ops.resize_linear(x.astype("uint8"), [3, LONG // 3]) * 1.0,
}


def longest_constant(module):
    return max(map(len, re.findall(r"dense<[^>]*>", module.text)), default=0)


@pytest.mark.parametrize("name", sorted({key.split(":")[0] for key in examples((4, 4), "int8")}))
def test_no_op_or_gradient_has_a_table_of_constants(name):
    for key, (case,) in op_cases([name], ["float32"], 4096, gradients=True):
        if key.endswith("_reduce:prod (gradient)"):
            assert case.refused  # JAX has no derivative for a scatter that multiplies
        else:
            assert longest_constant(case.module) < 100


@pytest.mark.parametrize("name", WINDOWED)
def test_a_long_axis_takes_no_memory_on_the_host(name):
    fn = jax.value_and_grad(lambda x: WINDOWED[name](x).sum())
    tracemalloc.start()
    try:
        module = stablehlo.lower(fn, jax.ShapeDtypeStruct((5, LONG), "float32"))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert longest_constant(module) < 100
    assert peak < LONG
