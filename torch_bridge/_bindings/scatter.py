"""Reducing into slots."""

import torch

import xla_ops
from torch_bridge._bindings.gradients import correct_gradients
from torch_bridge._edges import NAN, longs, with_gradient
from torch_bridge._kernel import Kernel
from torch_bridge._registry import NUMBERS, Fix

Fix(
    "scatter_reduce",
    "runs on the host for `mean` and without `include_self`; the CPU plugin drops NaN",
    NUMBERS,
    lambda x: [
        x[3].scatter_reduce(0, longs(x, 0, 0, 1, 3), x[0], reduce, include_self=False)
        for reduce in ("amax", "amin", "mean")
    ],
).lower("scatter_reduce.two")(
    lambda *args: xla_ops.scatter_reduce(*args[:-1], include_self=args[-1])
)

index_reduce = Fix(
    "index_reduce",
    "runs on the host; its gradient loses NaN",
    NUMBERS,
    with_gradient(lambda x: x[2:].index_reduce(0, longs(x, 1, 1), x[:2], "amax")),
)
index_reduce.lower()(lambda *args: xla_ops.index_reduce(*args[:-1], include_self=args[-1]))


@index_reduce.around_autograd()
def _with_cpu_gradient(
    kernel: Kernel,
    x: torch.Tensor,
    dim: int,
    index: torch.Tensor,
    source: torch.Tensor,
    reduce: str,
    include_self: bool = True,
) -> torch.Tensor:
    """Nothing equals a NaN extreme, so its shares are 0 * inf, which XLA simplifies to 0."""
    result = kernel(x, dim, index, source, reduce, include_self=include_self)
    if reduce not in ("amax", "amin") or not result.requires_grad:
        return result
    lost = result.isnan()
    own = lost if include_self else lost.index_fill(dim, index.long(), False)
    return correct_gradients(
        result,
        lambda gradient: gradient.masked_fill(own, NAN),
        lambda gradient: gradient.masked_fill(lost.index_select(dim, index), NAN),
    )
