"""How to call array functions of `xla_ops`, and how to ask torch the same.

A function that a binding calls needs no row: tests/parity covers it through torch.
"""

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F

import xla_ops
from torch_bridge._dispatch.dtypes import COMPLEX, FLOATS, NUMBERS, REALS

INF = math.inf
WIDE = (torch.float32, torch.float64)
INDEX = [[0, 3, 3, 1, 0, 3], [2, 3, 0, 1, 0, 3]]


class Row(NamedTuple):
    """Both calls take two 4 x 6 operands. `ours` also gets the function under test, first."""

    name: str
    dtypes: tuple
    theirs: Callable
    ours: Callable
    differentiable: bool = True

    def in_jax(self, x, y):
        return self.ours(getattr(xla_ops, self.name), x, y)


def unary(name, dtypes, theirs, *args, differentiable=True, **kwargs):
    def ours(op, x, y):
        return op(x, *args, **kwargs)

    return Row(name, dtypes, lambda x, y: theirs(x), ours, differentiable)


def binary(name, dtypes, theirs=None, differentiable=True):
    return Row(
        name, dtypes, theirs or getattr(torch, name), lambda op, *xy: op(*xy), differentiable
    )


def same(name, dtypes, *args, differentiable=True):
    """An op that torch calls by the same name, with the same arguments."""
    theirs = getattr(torch, name, None) or getattr(F, name)
    return unary(name, dtypes, lambda x: theirs(x, *args), *args, differentiable=differentiable)


def longs(like, values):
    if isinstance(like, torch.Tensor):
        return torch.tensor(values).to(like.device)
    return jnp.array(values)


def nonzero(y):
    """An integer divisor that the CPU neither refuses nor overflows on."""
    return y if "float" in str(y.dtype) else (y & 6) + 1


def dividing(name, theirs, differentiable):
    return Row(
        name,
        NUMBERS,
        lambda x, y: theirs(x, nonzero(y)),
        lambda op, x, y: op(x, nonzero(y)),
        differentiable,
    )


def scattering(reduce, include_self):
    options = {"include_self": include_self}
    differentiable = reduce in ("sum", "mean")
    yield Row(
        "scatter_reduce",
        NUMBERS if reduce != "mean" else (*FLOATS, torch.int64),
        lambda x, y: x.scatter_reduce(0, longs(x, INDEX), y, reduce, **options),
        lambda op, x, y: op(x, 0, longs(x, INDEX), y, reduce, **options),
        differentiable,
    )
    if reduce != "sum":
        yield Row(
            "index_reduce",
            (*FLOATS, torch.int64),
            lambda x, y: x.index_reduce(1, longs(x, INDEX[0]), y, reduce, **options),
            lambda op, x, y: op(x, 1, longs(x, INDEX[0]), y, reduce, **options),
            differentiable,
        )


def bagging(mode):
    indices, offsets = [1, 2, 3, 0, 2], [0, 1, 3, 3]
    return Row(
        "embedding_bag",
        FLOATS,
        lambda x, y: F.embedding_bag(longs(x, indices), x, longs(x, offsets), mode=mode),
        lambda op, x, y: op(x, longs(x, indices), longs(x, offsets), mode),
    )


def values_of(name, *args):
    """Which of several equal elements these return is unspecified."""
    return Row(
        name,
        NUMBERS,
        lambda x, y: getattr(torch, name)(x, *args).values,
        lambda op, x, y: op(x, *args).values,
        differentiable=False,
    )


def image(fn):
    return lambda x: fn(x[None, None])[0, 0]


def pooled(fn):
    return lambda x: [part[0] for part in fn(x[None], return_indices=True)]


ROWS = [
    # Replacement and predicates
    same("nan_to_num", (*REALS, torch.complex64)),
    same("nan_to_num", FLOATS, -INF, INF, -INF),
    same("nan_to_num", FLOATS, 1e6, -2.5, 7),
    same("triu", REALS, 1),
    same("tril", REALS, -1),
    *(same(n, (*REALS, *COMPLEX), differentiable=False) for n in ("isnan", "isinf", "isfinite")),
    *(same(n, REALS, differentiable=False) for n in ("isposinf", "isneginf", "signbit")),
    Row(
        "equal",
        REALS,
        lambda x, y: [torch.equal(x, x), torch.equal(x, y)],
        lambda op, x, y: [op(x, x), op(x, y)],
        differentiable=False,
    ),
    # Arithmetic
    Row("multiply", NUMBERS, lambda x, y: x * (y > 0), lambda op, x, y: op(x, y > 0)),
    dividing("floor_divide", torch.floor_divide, False),
    dividing("trunc_divide", lambda x, y: x.div(y, rounding_mode="trunc"), False),
    dividing("remainder", torch.remainder, True),
    dividing("power", torch.pow, False),
    Row("lerp", FLOATS, lambda x, y: x.lerp(y, 0.75), lambda op, x, y: op(x, y, 0.75)),
    binary("copysign", FLOATS),
    binary("nextafter", FLOATS, differentiable=False),
    binary("heaviside", REALS, differentiable=False),
    *(binary(name, FLOATS) for name in ("hypot", "logaddexp", "logaddexp2")),
    same("logit", FLOATS, 0.125),
    # Activations
    same("relu", NUMBERS),
    same("threshold", NUMBERS, 1, 5),
    same("hardtanh", FLOATS, -3, 6),
    same("leaky_relu", FLOATS, 0.25),
    same("softshrink", FLOATS, 3.0),
    same("elu", FLOATS, 2.0),
    same("celu", FLOATS, 2.0),
    *(same(name, FLOATS) for name in ("selu", "hardsigmoid", "hardswish")),
    unary("gelu", FLOATS, lambda x: F.gelu(x, approximate="tanh"), approximate=True),
    unary("log_sigmoid", FLOATS, F.logsigmoid),
    # Extremes and orderings
    *(binary(name, REALS) for name in ("maximum", "minimum", "fmax", "fmin")),
    same("clamp", NUMBERS, None, 3),
    Row("clamp", NUMBERS, torch.clamp, lambda op, x, y: op(x, y)),
    *(same(name, REALS, *axis) for name in ("amax", "amin") for axis in ([], [-1])),
    *(same(n, NUMBERS, *a, differentiable=False) for n in ("argmax", "argmin") for a in ([], [-1])),
    unary("max_with_indices", REALS, lambda x: x.max(-1), -1),
    unary("min_with_indices", REALS, lambda x: x.min(0), 0),
    unary("sort", REALS, lambda x: x.sort(stable=True)),
    unary("sort", REALS, lambda x: x.sort(dim=0, descending=True, stable=True), 0, descending=True),
    values_of("topk", 2),
    values_of("kthvalue", 5),
    values_of("median", -1),
    values_of("nanmedian", -1),
    Row(
        "searchsorted",
        NUMBERS,
        lambda x, y: torch.searchsorted(longs(x, [0, 3, 3, 6]), x),
        lambda op, x, y: op(longs(x, [0, 3, 3, 6]), x),
        differentiable=False,
    ),
    Row(
        "isin",
        NUMBERS,
        lambda x, y: [torch.isin(x, y[:1]), torch.isin(x, y[..., None] * longs(x, [1, 1]))],
        lambda op, x, y: [op(x, y[:1]), op(x, y[..., None] * longs(x, [1, 1]))],
        differentiable=False,
    ),
    # Reductions and scans
    *(same(name, REALS, -1) for name in ("sum", "nansum", "prod", "cumsum", "cumprod")),
    *(same(name, REALS, -1) for name in ("cummax", "cummin")),
    *(same(name, FLOATS, -1) for name in ("mean", "nanmean", "var", "std", "logsumexp")),
    *(same(name, FLOATS, -1) for name in ("softmax", "log_softmax", "logcumsumexp")),
    same("count_nonzero", REALS, -1, differentiable=False),
    # Norms and normalisation
    *(
        unary("vector_norm", FLOATS, lambda x, p=p: torch.linalg.vector_norm(x, p, -1), p, -1)
        for p in (1, 2, 3, INF)
    ),
    Row("cdist", WIDE, lambda x, y: torch.cdist(x, y, 3), lambda op, x, y: op(x, y, 3)),
    same("pdist", WIDE, 2),
    same("pdist", WIDE, INF),
    same("layer_norm", FLOATS, [6]),
    same("group_norm", FLOATS, 2),
    unary("batch_norm", FLOATS, lambda x: F.batch_norm(x, None, None, training=True)),
    # Losses
    Row(
        "nll_loss",
        FLOATS,
        lambda x, y: F.nll_loss(x, longs(x, [0, -100, 2, 3])),
        lambda op, x, y: op(x, longs(x, [0, -100, 2, 3])),
    ),
    Row(
        "smooth_l1_loss",
        WIDE,
        lambda x, y: F.smooth_l1_loss(x, y, reduction="none", beta=2.0),
        lambda op, x, y: op(x, y, reduction="none", beta=2.0),
    ),
    # Pooling and resizing
    unary("max_pool", NUMBERS, pooled(lambda x, **k: F.max_pool2d(x, 2, **k)), [2, 2]),
    unary("max_pool", FLOATS, pooled(lambda x, **k: F.max_pool2d(x, 4, 2, 1, **k)), [4, 4], 2, 1),
    unary(
        "adaptive_max_pool", FLOATS, pooled(lambda x, **k: F.adaptive_max_pool2d(x, 3, **k)), [3, 3]
    ),
    unary("avg_pool", FLOATS, image(lambda x: F.avg_pool2d(x, 3, 2, 1)), [3, 3], 2, 1),
    unary("resize_nearest", FLOATS, image(lambda x: F.interpolate(x, [7, 5])), [7, 5]),
    unary(
        "resize_linear", FLOATS, image(lambda x: F.interpolate(x, [7, 5], mode="bilinear")), [7, 5]
    ),
    # Scatters
    *scattering("sum", True),
    *scattering("mean", False),
    *scattering("prod", False),
    *scattering("amax", False),
    *scattering("amin", True),
    *map(bagging, ("sum", "mean", "max")),
]


def each(rows):
    """Run a test for each of `rows`."""
    return pytest.mark.parametrize("row", list(rows), ids=lambda row: row.name)


@contextlib.contextmanager
def naming(row, operands):
    """Say which row and operands failed, in a test that runs many."""
    try:
        yield
    except Exception as error:
        error.add_note(f"{row.name} of {operands}")
        raise


def accepted(row, pairs):
    """The pairs that the CPU has an answer for, which must include the first two."""
    found = list(pairs[:2])
    for pair in pairs[2:]:
        try:
            row.theirs(*pair)
        except (RuntimeError, IndexError, ValueError):
            continue
        found.append(pair)
    return found
