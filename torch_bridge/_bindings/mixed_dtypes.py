"""Ops that are right for one dtype, but promote wrongly or not at all."""

import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from torch_bridge._bindings.arguments import is_mixed
from torch_bridge._bindings.promotion import promoted
from torch_bridge._kernel import spliced
from torch_bridge._registry import INTEGERS, NUMBERS, REALS, Fix

comparison = Fix(
    "comparison",
    "`==`, `<` and their kin compare a scalar or 0-d tensor in the wrong dtype",
    REALS,
    lambda x: (x == 1e5, x < 300, x >= -1, x > 1e-9),
)
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    comparison.lower(f"{_name}.Scalar", f"{_name}.Tensor", when=is_mixed)(
        promoted(getattr(operator, _name))
    )

bitwise = Fix(
    "bitwise",
    "`&`, `|` and `^` keep the dtype of their first operand",
    INTEGERS,
    lambda x: ((x > 0) & x, (x > 0) | x, (x > 0) ^ 300),
)
for _name in ("and", "or", "xor"):
    bitwise.lower(f"bitwise_{_name}.Tensor", when=is_mixed)(
        promoted(getattr(jnp, f"bitwise_{_name}"))
    )

where = Fix(
    "where", "keeps the dtype of its first operand", REALS, lambda x: x.where(x > 0, x.float() / 4)
)


@where.lower("where.self", when=lambda condition, x, y: is_mixed(x, y))
def _where(condition: Array, x: Array, y: Array) -> Array:
    return promoted(lambda x, y: jnp.where(condition, x, y))(x, y)


def _cast_first(*, inexact: bool) -> Callable[..., torch.Tensor]:
    """torch_xla's own kernel, on operands that are already of the result's dtype."""
    cast = spliced(promoted(lambda *operands: operands, inexact=inexact))
    return lambda stock, *operands: stock(*cast(*operands))


def _not_one_float(*operands: Any) -> bool:
    return is_mixed(*operands) or not (operands[0].is_floating_point() or operands[0].is_complex())


def _to_float(name: str, fault: str, example: Callable[..., Any], *overloads: str) -> None:
    Fix(name, fault, REALS, example).compose(*overloads, when=_not_one_float)(
        _cast_first(inexact=True)
    )


_to_float("atan2", "promotes mixed dtypes wrongly", lambda x: x[3].atan2(x[2, 0].double()))
_to_float("xlogy", "fails on scalars and mixed dtypes", lambda x: x[3].xlogy(2.5), "xlogy.Tensor")
_to_float("erfc", "fails on integers", lambda x: x[3].erfc())
_to_float("erfinv", "fails on integers", lambda x: x[3].erfinv())

fmod = Fix("fmod", "fails on a scalar beyond the dtype's range", NUMBERS, lambda x: x[2].fmod(300))
fmod.lower("fmod.Scalar", "fmod.Tensor", when=is_mixed)(promoted(jnp.fmod))
