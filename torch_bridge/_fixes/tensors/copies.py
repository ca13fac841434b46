"""Copies that must broadcast, reach every alias, or share memory."""

import copy
import functools
from typing import Any

import torch
import torch.nn.functional as F

from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._fixes.arguments import aten
from torch_bridge._fixes.tensors import methods
from torch_bridge._runtime import views

copy_from_host = Fix(
    "copy_from_host",
    "`copy_` from a CPU tensor takes the source's shape, and does not broadcast",
    example=lambda x: torch.zeros_like(x).copy_(x[3].cpu()),
)


@copy_from_host.wrap(aten.copy.default, aten.copy_.default)
def _copy(stock: Kernel, self: torch.Tensor, src: torch.Tensor, non_blocking: bool) -> torch.Tensor:
    if isinstance(src, torch.Tensor) and src.is_cpu and src.shape != self.shape:
        src.expand(self.shape)  # which raises if the shapes do not fit
        src = aten._to_copy.default(src, dtype=self.dtype, device=self.device)
    return stock(self, src, non_blocking)


def _statistics_example(x: torch.Tensor) -> torch.Tensor:
    statistics = torch.ones_like(x[2:])
    F.batch_norm(x[2:, :3], statistics[0, :3], statistics[1, :3], training=True)
    return statistics


running_statistics = Fix(
    "running_statistics",
    "batch norm's update of its running statistics reaches no tensor that shares their memory",
    dtypes=(torch.float32,),
    needs=("batch_norm",),
    example=_statistics_example,
)


@running_statistics.wrap(aten.native_batch_norm.default, key="Functionalize")
def _batch_norm(
    stock: Kernel,
    input: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    training: bool,
    *options: Any,
) -> Any:
    """The op's schema does not declare these writes, so functionalization misses them."""
    results = stock(input, weight, bias, running_mean, running_var, training, *options)
    if training:
        for running in (running_mean, running_var):
            if running is not None and views.holds_xla_data(running):
                views.commit_write(running)
    return results


def _shallow_example(x: torch.Tensor) -> torch.Tensor:
    x = x.clone()
    copy.copy(x).zero_()
    return x


def _shallow_copy(self: torch.Tensor) -> torch.Tensor:
    """Without this, `copy.copy` rebuilds a tensor as pickle would, by way of the host."""
    if (inherited := getattr(super(torch.Tensor, self), "__copy__", None)) is not None:
        return inherited()
    kind = type(self)
    if kind.__reduce_ex__ is not torch.Tensor.__reduce_ex__ or not views.holds_xla_data(self):
        return views.rebuilt(self)
    with views.unseen_by_subclasses():
        alias = self.data if kind is torch.Tensor else self.data.as_subclass(kind)
        vars(alias).update(vars(self))
        return alias.requires_grad_(self.requires_grad)


shallow_copy = Fix(
    "shallow_copy",
    "`copy.copy` of a tensor does not share its memory",
    dtypes=(torch.float32,),
    example=_shallow_example,
    while_on=functools.partial(methods.attribute_set, "__copy__", _shallow_copy),
)
