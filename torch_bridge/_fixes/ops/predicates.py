"""Comparisons, and tests for infinity and equality."""

import torch
from jax import Array

import xla_ops
from torch_bridge._dispatch.dtypes import COMPLEX
from torch_bridge._dispatch.fix import Fix
from torch_bridge._dispatch.promotion import promoted
from torch_bridge._fixes.arguments import aten, is_complex, is_mixed
from torch_bridge._graph.plans import spliced

isposinf = Fix("isposinf", on_host=True, example=torch.isposinf)


@isposinf.lower(aten.isposinf.default)
def _isposinf(self: Array) -> Array:
    return xla_ops.isposinf(self)


isneginf = Fix("isneginf", "takes an integer's lowest value for -inf", example=torch.isneginf)


@isneginf.lower(aten.isneginf.default)
def _isneginf(self: Array) -> Array:
    return xla_ops.isneginf(self)


isnan = Fix(
    "isnan", "fails on bool and complex", dtypes=(torch.bool, *COMPLEX), example=torch.isnan
)


def _is_bool_or_complex(self: torch.Tensor) -> bool:
    return self.dtype == torch.bool or self.is_complex()


@isnan.lower(aten.isnan.default, when=_is_bool_or_complex)
def _isnan(self: Array) -> Array:
    return xla_ops.isnan(self)


isinf = Fix("isinf", "fails on complex", on_host=True, dtypes=COMPLEX, example=torch.isinf)


@isinf.lower(aten.isinf.default, when=is_complex)
def _isinf(self: Array) -> Array:
    return xla_ops.isinf(self)


equal = Fix(
    "equal",
    on_host=True,
    example=lambda x: (
        torch.equal(x, x),
        torch.equal(x[1:], x[1:].clone()),
        torch.equal(x[2], x[3]),
    ),
)
_equal_on_device = spliced(promoted(xla_ops.equal))


@equal.compose(aten.equal.default)
def _equal(self: torch.Tensor, other: torch.Tensor) -> bool:
    return self.shape == other.shape and bool(_equal_on_device(self, other).cpu())


comparison = Fix(
    "comparison",
    "`==`, `<` and their kin compare a scalar or 0-d tensor in the wrong dtype",
    example=lambda x: (x == 1e5, x < 300, x >= -1, x > 1e-9),
)


@comparison.lower(aten.eq.Scalar, aten.eq.Tensor, when=is_mixed)
@promoted
def _eq(self: Array, other: Array) -> Array:
    return self == other


@comparison.lower(aten.ne.Scalar, aten.ne.Tensor, when=is_mixed)
@promoted
def _ne(self: Array, other: Array) -> Array:
    return self != other


@comparison.lower(aten.lt.Scalar, aten.lt.Tensor, when=is_mixed)
@promoted
def _lt(self: Array, other: Array) -> Array:
    return self < other


@comparison.lower(aten.le.Scalar, aten.le.Tensor, when=is_mixed)
@promoted
def _le(self: Array, other: Array) -> Array:
    return self <= other


@comparison.lower(aten.gt.Scalar, aten.gt.Tensor, when=is_mixed)
@promoted
def _gt(self: Array, other: Array) -> Array:
    return self > other


@comparison.lower(aten.ge.Scalar, aten.ge.Tensor, when=is_mixed)
@promoted
def _ge(self: Array, other: Array) -> Array:
    return self >= other
