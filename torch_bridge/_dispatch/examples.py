"""The input that the fixes' examples run on."""

import math
from collections.abc import Callable

import torch

NAN, INF = math.nan, math.inf


def edge_values(dtype: torch.dtype) -> torch.Tensor:
    """A 4 x 6 CPU tensor. Its rows: special values, a full mask, large values, bounds and ties."""
    if dtype.is_complex:
        real = edge_values(dtype.to_real())
        return torch.complex(real, real.flip(0))
    if dtype == torch.bool:
        return edge_values(torch.int8) > 1
    small = [3, -3, 0, 6, -6, 6]
    if dtype.is_floating_point:
        rows = [[1.5, -NAN, -INF, INF, 0.0, -0.0], [-INF] * 6, [600, -480, 1, 2, 3, -8], small]
        return torch.tensor(rows, dtype=dtype)
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    large = [high // 8 + step for step in (2, 4, 3, 1, 4, 0)]
    return torch.tensor([[1, high, low, high - 1, 0, 7], [low] * 6, large, small]).to(dtype)


def with_gradient(fn: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[torch.Tensor], object]:
    """An example that gives `fn(x)` and, for floats, the gradient of its sum."""

    def example(x: torch.Tensor) -> object:
        if not x.is_floating_point():
            return fn(x)
        x = x.detach().requires_grad_()
        result = fn(x)
        return result.detach(), *torch.autograd.grad(result, x, torch.ones_like(result))

    return example


def longs(x: torch.Tensor, *values: int) -> torch.Tensor:
    """Indices for an example, on the device of `x`."""
    return torch.tensor(values).to(x.device)
