"""Sliding windows."""

from typing import Any

import torch
import torch.nn.functional as F
from jax import Array

from torch_bridge._dispatch.dtypes import FLOATS
from torch_bridge._dispatch.examples import with_gradient
from torch_bridge._dispatch.fix import Kernel, host_op
from torch_bridge._fixes.arguments import Sizes, aten
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime.dispatcher import is_functional_base
from xla_ops import internal


def _example(x: torch.Tensor) -> object:
    written = x.clone()
    written.unfold(1, 2, 3).fill_(1)
    return written, with_gradient(lambda x: x.unfold(1, 3, 2))(x)


unfold = host_op("unfold", "a write to its windows zeroes what lies between them", example=_example)


@unfold.wrap(aten.unfold.default, key="Functionalize")
def _unfold(stock: Kernel, self: torch.Tensor, dimension: int, size: int, step: int) -> Any:
    """torch would rebuild the base from the windows alone, so other views stand in."""
    if not (is_on_xla(self) and self.ndim and 0 < size <= min(step, self.size(dimension))):
        return stock(self, dimension, size, step)
    dim, length = dimension % self.ndim, self.size(dimension)
    count = (length - size) // step + 1
    if count * step > length:
        if not is_functional_base(self):  # the strides would be read as those of its base
            return stock(self, dimension, size, step)
        windows = torch.empty(self.shape, device="meta").unfold(dim, size, step)
        return self.as_strided(windows.shape, windows.stride(), 0)
    rows = self.narrow(dim, 0, count * step).unflatten(dim, (count, step))
    return rows.narrow(dim + 1, 0, size).movedim(dim + 1, -1)


@unfold.lower(aten.unfold_copy.default)
def _unfold_copy(self: Array, dimension: int, size: int, step: int) -> Array:
    return internal.unfold(self, dimension, size, step) if self.ndim else self[None][:size]


@unfold.lower(aten.unfold_backward.default)
def _unfold_backward(grad_in: Array, input_sizes: Sizes, dim: int, _size: int, step: int) -> Array:
    if not input_sizes:
        return grad_in.sum().astype(grad_in.dtype)
    return internal.fold(grad_in, dim, input_sizes[dim], step)


im2col = host_op(
    "im2col", dtypes=FLOATS, example=with_gradient(lambda x: F.unfold(x[None], 2, 2, 1))
)

im2col.lower(aten.im2col.default)(internal.im2col)
im2col.lower(aten.col2im.default)(internal.col2im)
