"""JAX functions with the results of eager PyTorch on the CPU, at the edges of every dtype."""

from xla_ops._dtypes import (
    finite_max,
    finite_min,
    has_infinity,
    max_identity,
    min_identity,
    saturating_cast,
)
from xla_ops._predicates import equal, isfinite, isinf, isnan, isneginf, isposinf
from xla_ops._replacement import nan_to_num, tril, triu

__all__ = [
    "equal",
    "finite_max",
    "finite_min",
    "has_infinity",
    "isfinite",
    "isinf",
    "isnan",
    "isneginf",
    "isposinf",
    "max_identity",
    "min_identity",
    "nan_to_num",
    "saturating_cast",
    "tril",
    "triu",
]

from xla_ops import _jagged  # noqa: E402
from xla_ops._jagged import *  # noqa: E402, F403

__all__ += _jagged.__all__
