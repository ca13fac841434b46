"""Ops that replace some elements."""

import xla_ops
from torch_bridge._edges import INF
from torch_bridge._registry import COMPLEX, FLOATS, Fix

Fix(
    "nan_to_num",
    "rejects infinite replacements, keeps bfloat16 infinities, skips complex input",
    (*FLOATS, *COMPLEX),
    lambda x: (x.nan_to_num(), x.nan_to_num(nan=-INF, posinf=INF, neginf=-INF)),
).lower()(xla_ops.nan_to_num)
