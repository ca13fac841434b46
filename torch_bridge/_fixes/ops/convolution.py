"""Convolutions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from jax import Array, lax

from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._fixes.arguments import Sizes, aten, is_float16
from torch_bridge._fixes.ops.matmul import NARROW_SUM, in_float32, long_rows, sums_in_float16
from torch_bridge._graph.plans import spliced
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import xla
from torch_bridge._runtime.dispatcher import with_views


def _example(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    long_sums = F.conv1d(long_rows(x)[..., None], x.new_ones(256, 256, 1))
    return long_sums, F.conv1d(x[None], x[3, :4, None, None].expand(4, 1, 2), groups=4)


convolution = Fix(
    "convolution",
    f"{NARROW_SUM}, where a depthwise float64 one also spreads NaN to every channel; "
    "its gradient and its transpose ignore `set_mat_mul_precision`",
    dtypes=(torch.float16, torch.float64),
    example=_example,
)


def _has_a_fault(input: torch.Tensor, transposed: bool, groups: int) -> bool:
    """The CPU plugin makes a depthwise float64 filter dense with zeros, and 0 * NaN is NaN."""
    depthwise = input.dtype == torch.float64 and 1 < groups == input.shape[1]
    ignores_precision = transposed and input.dtype == torch.float32 and input.numel() > 0
    return ignores_precision or sums_in_float16(input) or (depthwise and xla.platform() == "cpu")


@convolution.compose(aten.convolution.default, when=_has_a_fault, spared=(torch.bfloat16,))
def _convolution(
    stock: Kernel,
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    *rest: Any,
) -> torch.Tensor:
    options = bias, stride, padding, dilation, transposed, *rest
    if is_float16(input):
        return in_float32(stock, input, weight, *options)
    if input.dtype == torch.float32:
        precision = xla.matmul_precision()
        if precision == "default":
            return stock(input, weight, *options)
        return _transposed_at_precision(
            input, weight, bias, stride, padding, dilation, *rest, precision
        )
    # Groups of two channels stay apart.
    weight = _with_zero_channels(weight, 0 if transposed else 1)
    return stock(_with_zero_channels(input, 1), weight, *options)


def _with_zero_channels(x: torch.Tensor, dim: int) -> torch.Tensor:
    return torch.stack([x, torch.zeros_like(x)], dim + 1).flatten(dim, dim + 1)


@convolution.wrap(aten.convolution_backward.default)
def _convolution_backward(stock: Kernel, grad_output: torch.Tensor, *rest: Any) -> Any:
    if sums_in_float16(grad_output):
        return in_float32(stock, grad_output, *rest)
    precision = xla.matmul_precision()
    if precision == "default" or grad_output.dtype != torch.float32 or not grad_output.numel():
        return stock(grad_output, *rest)
    input, weight, _, stride, padding, dilation, transposed, _, groups, wanted = rest
    options = stride, padding, dilation, transposed, groups, precision
    gradients = _gradients_at_precision(grad_output, input, weight, *options)
    return tuple(found if needed else None for found, needed in zip(gradients, wanted, strict=True))


def _gradients(
    grad: Array,
    x: Array,
    weight: Array,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    groups: int,
    precision: str,
) -> tuple[Array, Array, Array]:
    """The gradients of the input, the weight and the bias."""
    rank = x.ndim - 2
    stride, padding, dilation = (tuple(v) * (rank // len(v)) for v in (stride, padding, dilation))
    # A transposed convolution is the gradient of an ordinary one from its result to its input.
    source, result = (grad, x) if transposed else (x, grad)

    def convolve(source: Array, weight: Array) -> Array:
        sides = [(side, side) for side in padding]
        full = lax.conv_general_dilated(
            source, weight, stride, sides, None, dilation, None, groups, precision=precision
        )
        return full[tuple(map(slice, result.shape))]

    forward, pullback = jax.vjp(convolve, source, weight)
    grad_source, grad_weight = pullback(result)
    return (
        forward if transposed else grad_source,
        grad_weight,
        jnp.sum(grad, (0, *range(2, x.ndim))),
    )


def _transposed(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    output_padding: Sizes,
    groups: int,
    precision: str,
) -> Array:
    sizes, kernel = np.array(x.shape[2:]), np.array(weight.shape[2:])
    sizes = (sizes - 1) * stride + (kernel - 1) * dilation + 1 - padding - padding + output_padding
    zeros = jnp.zeros((len(x), weight.shape[1] * groups, *sizes), x.dtype)
    result = _gradients(x, zeros, weight, stride, padding, dilation, False, groups, precision)[0]
    return result if bias is None else result + lax.broadcast_in_dim(bias, result.shape, [1])


_transposed_at_precision = spliced(_transposed, static=["groups"])
_gradients_at_precision = spliced(_gradients, static=["transposed", "groups"])


conv_tbc = Fix(
    "conv_tbc",
    "returns the bias alone",
    dtypes=(torch.float32, torch.float64),
    example=lambda x: F.conv_tbc(x[3].view(3, 1, 2), x[3].view(3, 2, 1), x[3, :1], 1),
)


@conv_tbc.compose(aten.conv_tbc.default)
@with_views
def _conv_tbc(
    self: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, pad: int
) -> torch.Tensor:
    device = next(x.device for x in (self, weight, bias) if is_on_xla(x))  # any may be on the host
    self, weight, bias = (x.to(device) for x in (self, weight, bias))
    result = F.conv1d(self.permute(1, 2, 0), weight.permute(2, 1, 0), bias, padding=pad)
    return result.permute(2, 0, 1)
