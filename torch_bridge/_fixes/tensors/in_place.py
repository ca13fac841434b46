"""Checking the shapes of an op in place once, and not at every call.

Functionalization checks each by running it on meta tensors, and torch's meta kernels are Python.
"""

import sys
from collections.abc import Hashable
from typing import Any

import torch

from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._fixes.arguments import aten
from torch_bridge._graph.plans import remember
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime.dispatcher import OpOverload

_accepted: dict[Hashable, bool] = {}


def _example(x: torch.Tensor) -> tuple[torch.Tensor, bool]:
    """The sum, and whether a second one ran none of torch's Python."""
    x, callees, profiler = x.clone().add_(1), set(), sys.getprofile()
    sys.setprofile(lambda frame, *_: callees.add(frame.f_globals["__name__"]))
    try:
        x.add_(1)
    finally:
        sys.setprofile(profiler)
    return x, not (is_on_xla(x) and any(name.endswith("meta_registrations") for name in callees))


in_place_checks = Fix(
    "in_place_checks",
    "checks the shapes of `+=`, `*=` and their kin in Python at every call, which is slow",
    dtypes=(torch.float32,),
    example=_example,
)


@in_place_checks.wrap(
    aten.add_.Tensor,
    aten.addcdiv_.default,
    aten.addcmul_.default,
    aten.div_.Tensor,
    aten.lerp_.Scalar,
    aten.mul_.Tensor,
    aten.relu_.default,
    aten.sub_.Tensor,
    key="Meta",
)
def _checked_once(op: OpOverload, stock: Kernel, keys: Any, self: Any, *rest: Any) -> torch.Tensor:
    """These accept or refuse a number by its type alone, and change nothing of a meta tensor."""
    key: list[Any] = [id(op)]
    for value in self, *rest:
        if type(value) is torch.Tensor:
            key += value.shape, value.stride(), value.dtype, value.is_meta
        elif type(value) in (bool, int, float):
            key.append(type(value))
        else:  # a subclass, or a symbol of torch.compile's
            return stock(keys, self, *rest)
    try:
        if tuple(key) in _accepted:
            return self
    except TypeError:  # a size that depends on the data
        return stock(keys, self, *rest)
    result = stock(keys, self, *rest)
    remember(_accepted, tuple(key), True, 2**12)
    return result
