"""Ops that replace some elements."""

import torch
from jax import Array

import xla_ops
from torch_bridge._bindings.arguments import (
    aten,
)
from torch_bridge._dispatch.dtypes import COMPLEX, FLOATS
from torch_bridge._dispatch.examples import INF
from torch_bridge._dispatch.fix import Fix


def _example(x: torch.Tensor) -> list[torch.Tensor]:
    results = x.nan_to_num(), x.nan_to_num(nan=-INF, posinf=INF, neginf=-INF)
    # torch_xla drops the imaginary part of complex128 on the way to the host.
    return [torch.view_as_real(result) if x.is_complex() else result for result in results]


nan_to_num = Fix(
    "nan_to_num",
    "rejects infinite replacements, keeps bfloat16 infinities, skips complex input",
    dtypes=(*FLOATS, *COMPLEX),
    example=_example,
)


@nan_to_num.lower(aten.nan_to_num.default)
def _nan_to_num(
    self: Array, nan: Array | None, posinf: Array | None, neginf: Array | None
) -> Array:
    return xla_ops.nan_to_num(self, nan, posinf, neginf)
