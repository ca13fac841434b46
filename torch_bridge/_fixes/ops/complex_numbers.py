"""Ops that torch_xla has only for real numbers."""

import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_bridge._dispatch.dtypes import COMPLEX, WIDE_FLOATS
from torch_bridge._dispatch.fix import Fix, host_op
from torch_bridge._fixes.arguments import Sizes, aten, is_complex

abs_ = Fix(
    "abs",
    "of a complex tensor is complex, which breaks `isclose`, `l1_loss` and spectrograms",
    dtypes=COMPLEX,
    example=lambda x: x[2].abs(),
)

abs_.lower(aten.abs.default, when=is_complex)(jnp.abs)

complex_shapes = Fix(
    "complex_shapes",
    "a complex value cannot pad; `view_as_real` aborts if transposed, as by `istft`",
    dtypes=COMPLEX,
    example=lambda x: torch.view_as_real(torch.constant_pad_nd(x, (2, -1), 1.5j)),
)


@complex_shapes.lower(aten.constant_pad_nd.default, when=is_complex)
def _constant_pad_nd(self: Array, pad: Sizes, value: Array) -> Array:
    sides = [(low, high, 0) for low, high in zip(pad[::2], pad[1::2], strict=True)]
    untouched = [(0, 0, 0)] * (self.ndim - len(sides))
    return lax.pad(self, value.astype(self.dtype), [*untouched, *reversed(sides)])


@complex_shapes.lower(aten.view_as_real_copy.default)
def _view_as_real(self: Array) -> Array:
    return jnp.stack([self.real, self.imag], -1)


complex_ = host_op("complex", dtypes=WIDE_FLOATS, example=lambda x: torch.complex(x[2], x[3]))
polar = host_op("polar", dtypes=WIDE_FLOATS, example=lambda x: torch.polar(x[2].abs(), x[3]))
conj = host_op("conj_physical", dtypes=COMPLEX, example=lambda x: x.conj_physical())


def _is_wide(x: torch.Tensor, y: torch.Tensor, /) -> bool:
    return x.dtype == y.dtype and x.dtype in WIDE_FLOATS


@complex_.lower(aten.complex.default, when=_is_wide)
def _complex(real: Array, imag: Array) -> Array:
    return lax.complex(*jnp.broadcast_arrays(real, imag))


@polar.lower(aten.polar.default, when=_is_wide)
def _polar(abs: Array, angle: Array) -> Array:
    return lax.complex(abs * jnp.cos(angle), abs * jnp.sin(angle))


conj.lower(aten._conj_physical.default)(jnp.conj)
