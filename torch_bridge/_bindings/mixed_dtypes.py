"""Ops that are right for one dtype, but promote wrongly or not at all."""

from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from torch_bridge._bindings.arguments import aten, is_mixed
from torch_bridge._dispatch.dtypes import INTEGERS, NUMBERS
from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._dispatch.promotion import promoted, result_type
from torch_bridge._graph import runtime
from torch_bridge._graph.plans import spliced
from xla_ops import internal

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


bitwise = Fix(
    "bitwise",
    "`&`, `|` and `^` keep the dtype of their first operand",
    dtypes=INTEGERS,
    example=lambda x: ((x > 0) & x, (x > 0) | x, (x > 0) ^ 300),
)


@bitwise.lower(aten.bitwise_and.Tensor, when=is_mixed)
@promoted
def _bitwise_and(self: Array, other: Array) -> Array:
    return self & other


@bitwise.lower(aten.bitwise_or.Tensor, when=is_mixed)
@promoted
def _bitwise_or(self: Array, other: Array) -> Array:
    return self | other


@bitwise.lower(aten.bitwise_xor.Tensor, when=is_mixed)
@promoted
def _bitwise_xor(self: Array, other: Array) -> Array:
    return self ^ other


where = Fix(
    "where", "keeps the dtype of its first operand", example=lambda x: x.where(x > 0, x.float() / 4)
)


def _has_mixed_branches(self: torch.Tensor, other: torch.Tensor) -> bool:
    return is_mixed(self, other)


@where.lower(aten.where.self, when=_has_mixed_branches)
def _where(condition: Array, self: Array, other: Array) -> Array:
    dtype = result_type(self, other)
    return jnp.where(condition, self.astype(dtype), other.astype(dtype))


atan2 = Fix(
    "atan2", "promotes mixed dtypes wrongly", example=lambda x: x[3].atan2(x[2, 0].double())
)
xlogy = Fix("xlogy", "fails on scalars and mixed dtypes", example=lambda x: x[3].xlogy(2.5))
erfc = Fix("erfc", "fails on integers", example=lambda x: x[3].erfc())
erfinv = Fix("erfinv", "fails on integers", example=lambda x: x[3].erfinv())


def _is_not_one_float(*operands: Any) -> bool:
    return is_mixed(*operands) or not (operands[0].is_floating_point() or operands[0].is_complex())


@atan2.compose(aten.atan2.default, when=_is_not_one_float)
@xlogy.compose(aten.xlogy.Tensor, when=_is_not_one_float)
@erfc.compose(aten.erfc.default, when=_is_not_one_float)
@erfinv.compose(aten.erfinv.default, when=_is_not_one_float)
def _on_floats(stock: Kernel, *operands: Any) -> torch.Tensor:
    """torch_xla's own kernel, on operands that are already of the result's dtype."""
    return stock(*_to_common_float(*operands))


@spliced
def _to_common_float(*operands: Array) -> list[Array]:
    return [x.astype(result_type(*operands, inexact=True)) for x in operands]


fmod = Fix(
    "fmod",
    "fails on a scalar beyond the dtype's range",
    dtypes=NUMBERS,
    example=lambda x: x[2].fmod(300),
)


def _is_mixed_or_on_tpu(self: torch.Tensor, other: object) -> bool:
    return is_mixed(self, other) or runtime.platform() == "tpu"


@fmod.lower(aten.fmod.Scalar, aten.fmod.Tensor, when=_is_mixed_or_on_tpu)
@promoted
def _fmod(self: Array, other: Array) -> Array:
    operands, dtype = internal.widen(self, other)
    return internal.fmod(*operands).astype(dtype)


bool_input = Fix(
    "bool_input",
    "`exp`, `sin`, `sqrt` and other float functions fail on bool, or return it",
    dtypes=(torch.bool,),
    example=lambda x: (x.asin(), x.exp(), x.sigmoid()),
)


@bool_input.intercept(
    aten.acos.default,
    aten.acosh.default,
    aten.asin.default,
    aten.asinh.default,
    aten.atan.default,
    aten.atanh.default,
    aten.cos.default,
    aten.cosh.default,
    aten.erf.default,
    aten.exp.default,
    aten.expm1.default,
    aten.reciprocal.default,
    aten.rsqrt.default,
    aten.sigmoid.default,
    aten.sin.default,
    aten.sinh.default,
    aten.sqrt.default,
    aten.tan.default,
    aten.tanh.default,
)
def _of_bool(stock: Kernel, self: torch.Tensor) -> torch.Tensor:
    return stock(self.to(torch.get_default_dtype()) if self.dtype == torch.bool else self)
