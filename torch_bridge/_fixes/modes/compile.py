"""Ops that fail only under torch.compile."""

from types import FunctionType
from typing import Any

import torch

from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._dispatch.kernels import stock_kernel
from torch_bridge._fixes.arguments import aten
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import targets
from torch_bridge._runtime.transforms import is_traced, real_inputs

_CPU = torch.DispatchKeySet(torch.DispatchKey.CPU)


def _squeezed(x: torch.Tensor) -> torch.Tensor:
    return (x[2:3] + 1).squeeze_(0)


def _example(x: torch.Tensor) -> torch.Tensor:
    fresh = FunctionType(_squeezed.__code__.replace(), globals())  # compiled code is cached
    return torch.compile(fresh, backend="openxla")(x) if is_on_xla(x) else fresh(x)


compiled_views = Fix(
    "compiled_views",
    "`torch.compile` fails on `squeeze_` and its kin, `quantile`, `alias_copy`, and writes to "
    "two views of one tensor",
    dtypes=(torch.float32,),
    example=_example,
)


@compiled_views.wrap(aten.as_strided_.default)
def _as_strided_(stock: Kernel, self: torch.Tensor, *layout: Any) -> torch.Tensor:
    """The CPU's kernel only sets the sizes and strides, which is all that a stand-in has."""
    if is_traced(self):
        return stock_kernel(aten.as_strided_.default, "CPU")(_CPU, self, *layout)
    return stock(self, *layout)


@compiled_views.wrap(aten.alias_copy.default, aten.detach_copy.default, key="Functionalize")
def _copy(stock: Kernel, self: torch.Tensor) -> torch.Tensor:
    """torch_xla adds no node, and then compiles nothing for a graph that has no other."""
    return self.clone() if is_on_xla(self) else stock(self)


@compiled_views.wrap(targets.OVERLAPPING_INPUTS)
def _overlapping_inputs(stock: Kernel, config: Any, inputs: list[Any], aliases: list[int]) -> Any:
    """To Python every XLA view starts at 0, so its stand-in overlaps all others of its base."""
    if all(inputs[i].device.type == "xla" for i in aliases):
        inputs = real_inputs(config, inputs)
    return stock(config, inputs, aliases)
