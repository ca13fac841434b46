"""A plain call is one compiled program, and gives what the function gives op by op."""

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest

import stablehlo
import xla_ops
from stablehlo._tpu_check.catalog import examples
from xla_ops._jit import inlining
from xla_ops.internal import array_functions

EXAMPLES = examples((5, 7), "float32")
IN_EVERY_RUN = ("amax", "median", "logcumsumexp", "ctc_loss", "jagged_max", "saturating_cast")
FLOATS, INTS = np.float32([[0.5, -2, np.nan], [3, np.inf, 1]]), np.int32([[1, -2, 2**24 + 1]])
HALVES, BYTES = FLOATS.astype(np.float16), np.uint8([0, 7, 255])

_compiled = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: event.endswith("backend_compile_duration") and _compiled.append(event)
)


def compiles(call, *args, **kwargs):
    before = len(_compiled)
    call(*args, **kwargs)
    return len(_compiled) - before


@pytest.mark.parametrize(
    "key", [pytest.param(k, marks=() if k in IN_EVERY_RUN else pytest.mark.slow) for k in EXAMPLES]
)
def test_the_first_call_compiles_one_program_and_the_second_none(key):
    example = EXAMPLES[key]
    first, second = (
        [jax.device_put(x) if x.ndim else x.item() for x in example.arrays(seed)] for seed in (0, 1)
    )
    # Its padding is cast on the way to the device.
    assert 1 <= compiles(example, *first) <= 1 + (key == "jagged_to_padded")
    assert compiles(example, *second) == 0


@pytest.mark.parametrize(
    "call",
    [
        lambda n: xla_ops.lerp(FLOATS, FLOATS, n / 7),
        lambda n: xla_ops.power(INTS, n),
        lambda n: xla_ops.hypot(jax.device_put(FLOATS), n / 7),
        lambda n: xla_ops.leaky_relu(HALVES, negative_slope=np.sqrt(n)),
        lambda n: xla_ops.var(np.full((2, 9), n / 3), [0, 1], correction=n),
        lambda n: xla_ops.nll_loss(FLOATS, [n, 0]),
        lambda n: xla_ops.jagged_amax(jax.device_put(BYTES), [0, n, 3]),
        lambda n: jax.vmap(xla_ops.nanmedian)(FLOATS + n),
    ],
)
def test_new_values_on_the_host_compile_nothing(call):
    assert [compiles(call, n) for n in (1, 2)] == [1, 0]


def outcome(name, args):
    try:
        results = jax.tree.leaves(getattr(xla_ops, name)(*args))
    except Exception as error:
        return type(error), str(error)
    return [(x.dtype, x.weak_type, repr(x.tolist())) for x in results]


CALLS = [
    ("multiply", FLOATS, 2**40),
    ("multiply", FLOATS, 2**70),
    ("multiply", HALVES, np.float32(3)),
    ("multiply", np.float16(2), 3.0),
    ("multiply", True, 2.0),
    ("multiply", np.int64([2**40]), FLOATS),
    ("maximum", BYTES, -1),
    ("maximum", BYTES, np.int64(300)),
    ("maximum", BYTES, [1, 2, 3]),
    ("maximum", HALVES, 1 + 2**-11 + 2**-30),
    ("threshold", INTS, 1 - 1e-12, 2.0**24 + 1),
    ("threshold", INTS, 0, np.nan),
    ("hardtanh", BYTES, -1, 300),
    ("hardtanh", FLOATS, 0, np.array(1e300)),
    ("hardtanh", jnp.asarray(FLOATS), 0.0, 1e300),
    ("celu", FLOATS, 0),
    ("saturating_cast", np.int64([2**40]), "int32"),
    ("amax", [[1, 2]], [0]),
    ("amax", INTS, np.array([1])),
    ("amax", INTS, 1, True),
    ("triu", INTS, jnp.array(1)),
    ("triu", INTS, 2**40),
    ("topk", INTS, 1),
    ("topk", INTS, 1.0),
    ("scatter_reduce", HALVES[0], 0, INTS[0, :1], np.float32(2), "sum"),
    ("scatter_reduce", HALVES[0], 0, INTS[0, :1], [2.0], "sum"),
    ("nll_loss", FLOATS, [2**40, 0]),
]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("wide", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("call", CALLS, ids=lambda call: call[0])
def test_jit_changes_no_result_or_error(call, wide, request):
    if wide:
        request.getfixturevalue("x64")
    name, *args = call
    with inlining():
        expected = outcome(name, args)
    assert outcome(name, args) == expected


def test_a_divisor_of_zero_is_refused():
    with pytest.raises(ValueError, match="not 0"):
        xla_ops.avg_pool(FLOATS, [1], divisor_override=0)


def test_a_list_that_changes_is_read_again():
    axes = [0]
    assert xla_ops.amax(INTS, axes).shape == (3,)
    axes[0] = 1
    assert xla_ops.amax(INTS, axes).shape == (1,)


def test_the_docstring_names_the_static_arguments():
    assert "Static arguments: `axis`, `keepdims`." in xla_ops.var.__doc__
    assert "Static arguments: `max_length`." in xla_ops.jagged_to_padded.__doc__
    for name, fn in array_functions().items():
        static = [k for k, kind in fn.__annotations__.items() if "jax.Array" not in str(kind)]
        assert ("Static arguments" in fn.__doc__) == bool({*static} - {"return"}), name


def test_jax_exports_a_symbolic_size():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 3"), np.float32)
    exported = jax.export.export(jax.jit(lambda x: xla_ops.clamp(x, 0, 1.0)))(x)
    np.testing.assert_array_equal(exported.call(FLOATS), FLOATS.clip(0, 1))


def test_a_lowered_module_holds_numbers_as_constants():
    text = stablehlo.export("multiply", jax.ShapeDtypeStruct((2,), "float32"), 0.1)
    assert "f64" not in text
