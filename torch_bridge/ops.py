"""The array functions of `xla_ops` on XLA tensors, through `jax_op`. They need no `enable()`.

>>> import torch, torch_xla
>>> x = torch.tensor([float("nan"), 1e6]).to(torch_xla.device())
>>> saturating_cast(x, torch.int8).tolist()
[0, 127]
"""

import inspect
from collections.abc import Callable
from typing import Any

import xla_ops
from torch_bridge._jax_op import jax_op


def _takes_arrays(name: str) -> bool:
    return next(iter(inspect.signature(getattr(xla_ops, name)).parameters)) != "dtype"


_OPS = {name: jax_op(getattr(xla_ops, name)) for name in xla_ops.__all__ if _takes_arrays(name)}
__all__ = list(_OPS)
globals().update(_OPS)


def __getattr__(name: str) -> Callable[..., Any]:
    raise AttributeError(f"torch_bridge.ops has no {name!r}; it has {', '.join(_OPS)}")
