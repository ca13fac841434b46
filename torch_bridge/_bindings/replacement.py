"""Ops that replace some elements."""

import torch

import xla_ops
from torch_bridge._edges import INF
from torch_bridge._registry import COMPLEX, FLOATS, Fix


def _example(x: torch.Tensor) -> list[torch.Tensor]:
    results = x.nan_to_num(), x.nan_to_num(nan=-INF, posinf=INF, neginf=-INF)
    # torch_xla drops the imaginary part of complex128 on the way to the host.
    return [torch.view_as_real(result) if x.is_complex() else result for result in results]


Fix(
    "nan_to_num",
    "rejects infinite replacements, keeps bfloat16 infinities, skips complex input",
    (*FLOATS, *COMPLEX),
    _example,
).lower()(xla_ops.nan_to_num)
