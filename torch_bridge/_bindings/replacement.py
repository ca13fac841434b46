"""Ops that replace some elements."""

from jax import Array

import xla_ops
from torch_bridge._bindings.arguments import aten
from torch_bridge._dispatch.dtypes import COMPLEX, FLOATS
from torch_bridge._dispatch.examples import INF
from torch_bridge._dispatch.fix import Fix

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
