"""Fourier transforms. All of `torch.fft`, and `stft`, come down to these three."""

from typing import Any

import torch
from jax import Array
from jax.numpy import fft as transforms

from torch_bridge._dispatch.dtypes import WIDE_FLOATS
from torch_bridge._dispatch.fix import Kernel, host_op
from torch_bridge._fixes.arguments import Sizes, aten

# JAX's name for each of aten's scalings (none, by the root of the size, by the size).
_FORWARD, _INVERSE = ("backward", "ortho", "forward"), ("forward", "ortho", "backward")

fft = host_op(
    "fft",
    dtypes=WIDE_FLOATS,
    example=lambda x: torch.fft.irfft(torch.fft.fft(torch.fft.rfft(x[3]))),
)


def _has_elements(self: torch.Tensor) -> bool:
    return self.numel() > 0


@fft.lower(aten._fft_c2c.default, when=_has_elements)
def _fft_c2c(self: Array, dim: Sizes, normalization: int, forward: bool) -> Array:
    for axis in dim:
        if forward:
            self = transforms.fft(self, axis=axis, norm=_FORWARD[normalization])
        else:
            self = transforms.ifft(self, axis=axis, norm=_INVERSE[normalization])
    return self


@fft.lower(aten._fft_r2c.default, when=_has_elements)
def _fft_r2c(self: Array, dim: Sizes, normalization: int, onesided: bool) -> Array:
    last = transforms.rfft if onesided else transforms.fft
    spectrum = last(self, axis=dim[-1], norm=_FORWARD[normalization])
    return _fft_c2c(spectrum, dim[:-1], normalization, forward=True)


@fft.lower(aten._fft_c2r.default, when=_has_elements)
def _fft_c2r(self: Array, dim: Sizes, normalization: int, last_dim_size: int) -> Array:
    spectrum = _fft_c2c(self, dim[:-1], normalization, forward=False)
    return transforms.irfft(spectrum, last_dim_size, dim[-1], _INVERSE[normalization])


@fft.wrap(aten._fft_r2c.default, key="AutogradXLA")
def _with_settled_gradient(stock: Kernel, *values: Any) -> torch.Tensor:
    """torch's backward holds the gradient's sizes while a pending write to it frees them."""
    spectrum = stock(*values)
    if spectrum.grad_fn is not None:
        spectrum.grad_fn.register_prehook(_cloned)
    return spectrum


def _cloned(gradients: tuple[torch.Tensor | None, ...]) -> tuple[torch.Tensor | None, ...]:
    return tuple(None if gradient is None else gradient.clone() for gradient in gradients)
