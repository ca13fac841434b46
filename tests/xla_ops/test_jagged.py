"""The jagged functions against torch on the CPU, one dense row at a time."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import xla_ops

INF, NAN = math.inf, math.nan
FLOATS = ["float16", "bfloat16", "float32", "float64"]
DTYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", *FLOATS]
EXTREMES = ["amax", "amin", "argmax", "argmin", "max", "min"]
TOTALS = ["sum", "mean", "logsumexp", "softmax"]

pytestmark = pytest.mark.usefixtures("x64")


def function(name):
    return getattr(xla_ops, f"jagged_{name}")


def to_jax(tensor):
    wide = tensor.double() if tensor.is_floating_point() else tensor
    return jnp.asarray(wide.detach().numpy().astype(jnp.dtype(str(tensor.dtype)[6:])))


def to_torch(array):
    wide = np.array(array, np.float64 if jnp.issubdtype(array.dtype, jnp.floating) else None)
    return torch.from_numpy(wide).to(getattr(torch, array.dtype.name))


def edge_rows(dtype):
    if dtype == "bool":
        rows = [[False, False], [False, True, True], [True, True], [True, False, False]]
    elif dtype in FLOATS:
        big = torch.finfo(getattr(torch, dtype)).max
        rows = [[-INF] * 3, [INF] * 2, [1, NAN, INF, NAN], [NAN], [-INF, -big], [big, INF, -INF]]
        rows += [[2, -NAN], [3, 7, 7, -1, -1], [-0.0, 0.0]]
    else:
        low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
        rows = [[low] * 3, [high] * 2, [high - 1, high, low + 1, low], [3, 7, 7, 1, 1]]
        if dtype == "int64":
            rows += [[step + sign * 2**60 for step in (1, 3, 0, 2)] for sign in (1, -1)]
    rows = [[], rows[0], [], [], *rows[1:], []]
    values = torch.tensor([*itertools.chain(*rows)], dtype=getattr(torch, dtype))
    return values, np.cumsum([0, *map(len, rows)])


def row_result(name, row):
    if name in ("max", "min"):
        return tuple(getattr(row, name)(0)) if len(row) else empty_result(name, row)
    if name in EXTREMES and not len(row):
        return empty_result(name, row)
    if name.startswith("arg") and row.dtype == torch.bool:
        row = row.byte()
    if name in TOTALS[1:] and not row.is_floating_point():
        row = row.float()
    return getattr(row, name)(0)


def empty_result(name, row):
    if row.dtype == torch.bool:
        limits = False, True
    elif row.is_floating_point():
        limits = -INF, INF
    else:
        limits = torch.iinfo(row.dtype).min, torch.iinfo(row.dtype).max
    value = torch.full(row.shape[1:], limits["min" in name], dtype=row.dtype)
    index = torch.zeros(row.shape[1:], dtype=torch.int64)
    return {"a": value, "arg": index, "": (value, index)}[name[:-3]]


def row_by_row(name, values, offsets, lengths=None):
    lengths = np.diff(offsets) if lengths is None else lengths
    spans = [slice(start, start + n) for start, n in zip(offsets[:-1], lengths, strict=True)]
    results = [row_result(name, values[span]) for span in spans]
    if name == "softmax":
        laid_out = torch.zeros_like(values, dtype=results[0].dtype)
        for span, result in zip(spans, results, strict=True):
            laid_out[span] = result
        return laid_out
    if name in ("max", "min"):
        return tuple(torch.stack(part) for part in zip(*results, strict=True))
    return torch.stack(results)


@jax.jit
def everything(values, offsets, lengths=None):
    return {name: function(name)(values, offsets, lengths=lengths) for name in EXTREMES + TOTALS}


@jax.jit
def gradients(values, offsets, lengths, weights):
    def loss(values, name):
        result = jax.tree.leaves(function(name)(values, offsets, lengths=lengths))[0]
        return jnp.sum(result * weights[: len(result)])

    return {name: jax.grad(loss)(values, name) for name in ("amax", "amin", "max", "min", *TOTALS)}


def assert_rows_match(values, offsets, lengths=None):
    for name, got in everything(to_jax(values), offsets, lengths).items():
        tolerance = {"rtol": 0, "atol": 0} if name in EXTREMES else {}
        torch.testing.assert_close(
            {name: jax.tree.map(to_torch, got)},
            {name: row_by_row(name, values, offsets, lengths)},
            equal_nan=True,
            **tolerance,
        )


@pytest.mark.parametrize("dtype", DTYPES)
def test_edge_rows(dtype):
    assert_rows_match(*edge_rows(dtype))


@pytest.mark.parametrize("length", [1, 40])
def test_an_extreme_keeps_the_sign_of_zero(length):
    values = np.float32([-0.0, 0.0]).repeat(length)
    for name in ("amax", "amin"):
        assert np.signbit(function(name)(values, [0, length, 2 * length])).tolist() == [True, False]


# Shapes are fixed so that each test compiles once: the offsets are traced.
ELEMENTS = {
    "float32": st.sampled_from([NAN, INF, -INF, 0.0, 1.0, -2.5, 90.0, -90.0]),
    "int64": st.sampled_from([-(2**63), -(2**63) + 1, 0, 2**63 - 1]) | st.integers(-3, 3),
}


def draw_jagged(data, dtype):
    elements = data.draw(st.lists(ELEMENTS[dtype], min_size=24, max_size=24))
    offsets = np.sort(data.draw(st.lists(st.integers(0, 12), min_size=6, max_size=6)))
    lengths = np.array([data.draw(st.integers(0, room)) for room in np.diff(offsets)])
    values = torch.tensor(elements, dtype=getattr(torch, dtype)).view(12, 2)
    return values, offsets, lengths


@given(data=st.data())
def test_any_float_rows(data):
    assert_rows_match(*draw_jagged(data, "float32"))


@given(data=st.data())
def test_any_integer_rows(data):
    values, offsets, lengths = draw_jagged(data, "int64")
    results = everything(to_jax(values), offsets, lengths)
    for name in (*EXTREMES, "sum"):
        want = row_by_row(name, values, offsets, lengths)
        torch.testing.assert_close(jax.tree.map(to_torch, results[name]), want, rtol=0, atol=0)


@given(data=st.data())
def test_any_gradient(data):
    values, offsets, lengths = draw_jagged(data, "float32")
    weights = torch.linspace(-1, 2, 24).view(12, 2)
    for name, got in gradients(to_jax(values), offsets, lengths, to_jax(weights)).items():
        leaf = values.clone().requires_grad_()
        result = jax.tree.leaves(row_by_row(name, leaf, offsets, lengths))[0]
        loss = (result * weights[: len(result)]).sum() + leaf[:0].sum()
        want = torch.autograd.grad(loss, leaf)[0]
        torch.testing.assert_close({name: to_torch(got)}, {name: want}, equal_nan=True)


@jax.jit
def bounds(values, offsets, lengths):
    return [function(name)(values, offsets, lengths=lengths) for name in ("amax", "amin")]


@pytest.mark.parametrize("dtype", ["bool", "int64", "float16"])
@given(
    offsets=st.lists(st.integers(0, 80), min_size=5, max_size=5).map(sorted),
    shortfall=st.integers(0, 17),
    seed=st.integers(0, 99),
)
def test_rows_long_enough_to_be_tiled(dtype, offsets, shortfall, seed):
    edges, _ = edge_rows(dtype)
    # Edge values are rare, so that one dropped or taken from a neighbour changes the result.
    picks = torch.randint(20 * len(edges), (80, 8), generator=torch.Generator().manual_seed(seed))
    values = edges[torch.where(picks < len(edges), picks, -1)]
    lengths = np.maximum(np.diff(offsets) - shortfall, 0)
    got = [*map(to_torch, bounds(to_jax(values), np.array(offsets), lengths))]
    want = [row_by_row(name, values, offsets, lengths) for name in ("amax", "amin")]
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def test_second_derivative():
    values = torch.tensor([0.5, -1.0, 2.0, 0.25], dtype=torch.float64)
    got = jax.jit(jax.hessian(lambda v: xla_ops.jagged_logsumexp(v, [0, 3, 4]).sum()))
    want = torch.func.hessian(lambda v: v[:3].logsumexp(0) + v[3])(values)
    torch.testing.assert_close(to_torch(got(to_jax(values))), want)


@pytest.mark.parametrize("lengths", [None, [2, 0, 29_000, 130]])
def test_long_rows_stay_accurate(lengths):
    values, offsets = torch.full((30_500,), 0.1), [5, 127, 127, 30_016, 30_400]
    got = xla_ops.jagged_sum(to_jax(values), offsets, lengths=lengths)
    torch.testing.assert_close(to_torch(got), row_by_row("sum", values, offsets, lengths))


@pytest.mark.parametrize(("shape", "offsets"), [((0, 2), [0, 0, 0]), ((3, 0), [0, 1, 3])])
def test_no_values(shape, offsets):
    assert_rows_match(torch.ones(shape), np.array(offsets))


def test_no_rows():
    results = everything(jnp.ones((3, 2, 1)), np.array([0]))
    assert results.pop("softmax").tolist() == [[[0], [0]]] * 3
    assert {leaf.shape for leaf in jax.tree.leaves(results)} == {(0, 2, 1)}


def test_memory_does_not_depend_on_the_longest_row():
    values, offsets = jax.ShapeDtypeStruct((2**12, 8), "float32"), jnp.zeros(257, int)
    for name in ("amax", "max", "softmax"):
        memory = jax.jit(function(name)).lower(values, offsets).compile().memory_analysis()
        assert memory.temp_size_in_bytes < 4 * values.size * 4


@pytest.mark.parametrize(
    ("dtype", "padding"),
    [
        ("int64", 2**63 - 1),
        ("int64", 1 - 2**60),
        ("uint8", np.uint8(255)),
        ("bool", True),
        ("bfloat16", -INF),
        ("float64", 0.1),
        ("complex64", 1j),
    ],
)
def test_padding_is_exact_and_undone(dtype, padding):
    values = jnp.arange(4).astype(dtype)
    a, b, c, d = values.tolist()
    padded = xla_ops.jagged_to_padded(values, [0, 1, 1, 4], padding)
    assert padded.dtype == dtype
    assert padded.tolist() == [[a, padding, padding], [padding] * 3, [b, c, d]]
    assert xla_ops.jagged_from_padded(padded, [0, 1, 1, 4]).tolist() == [a, b, c, d]


def test_padding_with_everything_traced():
    @jax.jit
    def round_trip(values, offsets, lengths, padding):
        padded = xla_ops.jagged_to_padded(values, offsets, padding, lengths=lengths, max_length=2)
        return xla_ops.jagged_from_padded(padded, offsets, lengths=lengths, total_length=6), padded

    arguments = jnp.arange(1.0, 7.0), jnp.array([0, 2, 6]), jnp.array([1, 3]), NAN
    values, padded = round_trip(*arguments)
    np.testing.assert_array_equal(padded, [[1, NAN], [3, 4]])
    assert values.tolist() == [1, 0, 3, 4, 0, 0]
    gradient = jax.grad(lambda *a: round_trip(*a)[0].sum())(*arguments)
    assert gradient.tolist() == [1, 0, 1, 1, 0, 0]


def test_padding_nothing():
    padded = xla_ops.jagged_to_padded(jnp.ones((0, 1)), [0, 0], 7, max_length=2)
    assert padded.tolist() == [[[7], [7]]]
    assert xla_ops.jagged_to_padded(jnp.ones(3), [0]).shape == (0, 0)
    assert xla_ops.jagged_from_padded(jnp.ones((1, 0)), [0, 2]).tolist() == [0, 0]


@pytest.mark.parametrize(
    "offsets",
    [
        (0, 2, 200),
        [np.int16(0), 2, 200],
        np.array([0, 9, 2, 9, 200], np.int32)[::2],
        np.array([0, 2, 200], np.uint64),
        np.array([0, 2, 200], np.uint8),
    ],
)
def test_forms_of_input(offsets):
    for form in (offsets, jnp.asarray(offsets)):
        assert xla_ops.jagged_sum([1] * 300, form).tolist() == [2, 198]


def test_batches():
    offsets = jnp.array([[0, 1, 3], [0, 2, 3]])
    sums = jax.vmap(xla_ops.jagged_sum, (None, 0))(jnp.array([1, 2, 4]), offsets)
    assert sums.tolist() == [[1, 6], [3, 4]]


def test_sum_casts_first():
    values = jnp.array([0.75, 0.75, 0.0])
    assert xla_ops.jagged_sum(values, [0, 2, 3], dtype=int).tolist() == [0, 0]
    assert xla_ops.jagged_sum(values, [0, 2, 3], dtype=bool).tolist() == [True, False]


def test_bad_offsets_on_the_device_are_clamped():
    values = jnp.array([1, 2, 4, 8])
    assert xla_ops.jagged_sum(values, jnp.array([-5, 3, 1, 2**40])).tolist() == [7, 0, 8]
    sums = xla_ops.jagged_sum(values, jnp.array([0, 1, 2, 3]), lengths=jnp.array([3, -1, 9]))
    assert sums.tolist() == [1, 0, 12]


@pytest.mark.parametrize(
    ("offsets", "lengths", "error", "message"),
    [
        ([0, 3, 2], None, ValueError, r"sorted offsets, but offsets\[1\] is 3"),
        (np.array([0, 3, 2], np.uint8), None, ValueError, "sorted"),
        ([-1, 2], None, ValueError, "out of range: the first is -1"),
        ([0, 5], None, ValueError, "out of range: the last is 5, with 4 values"),
        ([0.0, 2.0], None, TypeError, "integer offsets, got float64"),
        ([False, True], None, TypeError, "integer offsets, got bool"),
        ([], None, ValueError, "1-d offsets"),
        ([[0, 1]], None, ValueError, "1-d offsets"),
        ([0, 2, 4], [1], ValueError, "one length for each of 2 rows"),
        ([0, 2, 4], [1, -1], ValueError, "negative length"),
        ([0, 2, 4], [3, 1], ValueError, r"lengths\[0\] is 3, but only 2"),
    ],
)
def test_bad_layout(offsets, lengths, error, message):
    with pytest.raises(error, match=f"jagged_amax .*{message}"):
        xla_ops.jagged_amax(jnp.ones(4), offsets, lengths=lengths)


def test_bad_arguments():
    with pytest.raises(ValueError, match="at least 1-d"):
        xla_ops.jagged_sum(1.0, [0, 1])
    with pytest.raises(TypeError, match="real values"):
        xla_ops.jagged_max([1j], [0, 1])
    with pytest.raises(TypeError, match="needs max_length"):
        xla_ops.jagged_to_padded([1], jnp.array([0, 1]))
    with pytest.raises(ValueError, match="scalar for padding"):
        xla_ops.jagged_to_padded([1], [0, 1], np.ones(2))
    with pytest.raises(TypeError, match="needs total_length"):
        xla_ops.jagged_from_padded([[1]], jnp.array([0, 1]))
    with pytest.raises(ValueError, match="1 padded rows but offsets for 2"):
        xla_ops.jagged_from_padded([[1]], [0, 1, 1])


def test_without_x64():
    jax.config.update("jax_enable_x64", False)
    maxima, indices = xla_ops.jagged_max(np.array([1, 5, 2]), np.array([0, 2, 3]))
    assert (maxima.tolist(), indices.tolist(), indices.dtype) == ([5, 2], [1, 0], np.int32)
    with pytest.raises(OverflowError, match="jax_enable_x64"):
        xla_ops.jagged_amax(np.array([2**60]), [0, 1])
