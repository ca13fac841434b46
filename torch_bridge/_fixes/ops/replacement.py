"""Ops that replace some elements."""

import jax.numpy as jnp
import torch
from jax import Array

import xla_ops
from torch_bridge._dispatch.dtypes import COMPLEX, FLOATS
from torch_bridge._dispatch.examples import INF
from torch_bridge._dispatch.fix import Fix
from torch_bridge._dispatch.promotion import result_type
from torch_bridge._fixes.arguments import aten, is_mixed

nan_to_num = Fix(
    "nan_to_num",
    "rejects infinite replacements, keeps bfloat16 infinities, skips complex input",
    dtypes=(*FLOATS, *COMPLEX),
    example=lambda x: (x.nan_to_num(), x.nan_to_num(nan=-INF, posinf=INF, neginf=-INF)),
)


@nan_to_num.lower(aten.nan_to_num.default)
def _nan_to_num(
    self: Array, nan: Array | None, posinf: Array | None, neginf: Array | None
) -> Array:
    return xla_ops.nan_to_num(self, nan, posinf, neginf)


where = Fix(
    "where", "keeps the dtype of its first operand", example=lambda x: x.where(x > 0, x.float() / 4)
)


def _has_mixed_branches(self: torch.Tensor, other: torch.Tensor) -> bool:
    return is_mixed(self, other)


@where.lower(aten.where.self, when=_has_mixed_branches)
def _where(condition: Array, self: Array, other: Array) -> Array:
    dtype = result_type(self, other)
    return jnp.where(condition, self.astype(dtype), other.astype(dtype))
