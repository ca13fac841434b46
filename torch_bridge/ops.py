"""The array functions of `xla_ops` on XLA tensors, through `jax_op`. They need no `enable()`.

>>> import torch, torch_xla
>>> x = torch.tensor([float("nan"), 1e6]).to(torch_xla.device())
>>> saturating_cast(x, torch.int8).tolist()
[0, 127]
"""

from collections.abc import Callable
from typing import Any

from torch_bridge._graph.jax_op import jax_op
from xla_ops.internal import array_functions

_OPS = {name: jax_op(fn) for name, fn in array_functions().items()}
__all__ = list(_OPS)
globals().update(_OPS)


def __getattr__(name: str) -> Callable[..., Any]:
    raise AttributeError(f"torch_bridge.ops has no {name!r}; it has {', '.join(_OPS)}")
