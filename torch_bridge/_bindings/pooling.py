"""Pooling. The 1-d ops call the 2-d ones."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jax import Array

import xla_ops
from torch_bridge._bindings.arguments import Sizes, is_half
from torch_bridge._bindings.gradients import backward_of
from torch_bridge._edges import with_gradient
from torch_bridge._registry import FLOATS, NUMBERS, Fix
from xla_ops._pooling import Windows, unpool

max_pool = Fix(
    "max_pool",
    "gives a wrong or out-of-range index, and gradient, at NaN and -inf; dilation runs on the host",
    NUMBERS,
    lambda x: (
        F.max_pool2d(x[None], (1, 2), return_indices=True),
        with_gradient(lambda x: F.max_pool2d(x[None], 2, 1, dilation=2))(x),
    ),
)
adaptive_max_pool = Fix(
    "adaptive_max_pool",
    "its index and gradient pass over NaN; uneven windows run on the host",
    FLOATS,
    lambda x: [F.adaptive_max_pool2d(x[None], size, return_indices=True) for size in (2, 3)],
)
avg_pool = Fix(
    "avg_pool",
    "ignores `divisor_override` at the edges; adds 16-bit floats in 16 bits; integers give 0",
    (*FLOATS, torch.int64),
    with_gradient(lambda x: F.avg_pool2d(x[None, 3:], 3, 2, 1, True, False, 4)),
)
adaptive_avg_pool = Fix(
    "adaptive_avg_pool",
    "adds 16-bit floats in 16 bits",
    FLOATS,
    lambda x: F.adaptive_avg_pool2d(x[2, 0].expand(1, 32, 32), 2),
)


def _bind(rank: int) -> None:
    def window(kernel: Sizes, stride: Sizes) -> tuple[Sizes, Sizes | None]:
        return tuple(np.broadcast_to(kernel, rank).tolist()), stride or None

    max_pool.use_torch_autograd(f"max_pool{rank}d")

    @max_pool.lower(f"max_pool{rank}d_with_indices")
    def maxima(
        x: Array, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
    ) -> Any:
        return xla_ops.max_pool(x, *window(kernel, stride), padding, dilation, ceil_mode=ceil_mode)

    @max_pool.lower(f"max_pool{rank}d_with_indices_backward")
    def maxima_backward(grad: Array, x: Array, kernel: Sizes, stride: Sizes, *rest: Any) -> Array:
        *options, indices = rest
        return Windows.over(x, *window(kernel, stride), *options).spread(grad, indices)

    adaptive_max_pool.lower(f"adaptive_max_pool{rank}d")(xla_ops.adaptive_max_pool)
    adaptive_max_pool.lower(f"adaptive_max_pool{rank}d_backward")(
        lambda grad, x, indices: unpool(grad, indices, x.shape[-rank:])
    )

    @avg_pool.lower(f"avg_pool{rank}d")
    def means(
        x: Array,
        kernel: Sizes,
        stride: Sizes,
        padding: Sizes,
        ceil_mode: bool,
        count_padding: bool,
        divisor: int | None,
    ) -> Array:
        return xla_ops.avg_pool(
            x,
            *window(kernel, stride),
            padding,
            ceil_mode=ceil_mode,
            count_include_pad=count_padding,
            divisor_override=divisor,
        )

    avg_pool.lower(f"avg_pool{rank}d_backward")(backward_of(means))
    adaptive_avg_pool.compose(f"_adaptive_avg_pool{rank}d", when=is_half)(
        lambda stock, x, size: stock(x.float(), size).to(x.dtype)
    )


_bind(2)
_bind(3)
