"""Derivatives under torch.func, which torch.compile takes the same way."""

from typing import Any

import jax.numpy as jnp
import torch
import torch.nn.functional as F
from jax import Array

from torch_bridge._dispatch.blame import passing_on
from torch_bridge._dispatch.dtypes import WIDE_FLOATS
from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._dispatch.kernels import torch_autograd
from torch_bridge._fixes.arguments import aten, is_complex
from torch_bridge._graph.plans import spliced
from torch_bridge._runtime import xla

lost_gradients = Fix(
    "lost_gradients",
    "`diag`, `cross`, `kl_div`, `logdet`, `inverse`, `qr` and `svd` have a gradient of 0 under "
    "`torch.compile` and `torch.func`",
    dtypes=WIDE_FLOATS,
    example=lambda x: torch.func.jacrev(torch.diag)(x[3]),
)
# torch has no derivative for these but that of their parts, which a kernel for XLA turns off.
lost_gradients.wrap(
    aten.cross.default,
    aten.inverse.default,
    aten.kl_div.default,
    aten.logdet.default,
    aten.qr.default,
    aten.selu_.default,
    aten.svd.default,
    key="AutogradXLA",
)(torch_autograd)


@lost_gradients.wrap(aten.diag.default, key="AutogradXLA")
def _diag(stock: Kernel, self: torch.Tensor, diagonal: int) -> torch.Tensor:
    """Its parts include `diag_embed`, which torch_xla has only under functionalization."""
    if xla.flag_is_set("XLA_DISABLE_FUNCTIONALIZATION"):
        return stock(self, diagonal)
    return passing_on(aten.diag.default.decompose)(self, diagonal)


batched_gradients = Fix(
    "batched_gradients",
    "`jacrev` fails on `sigmoid`, `softplus` and their kin; complex `tanh` has a wrong gradient",
    dtypes=WIDE_FLOATS,
    example=lambda x: [torch.func.jacrev(fn)(x[3]) for fn in (torch.sigmoid, F.softplus)],
)


def _broadcasts(*values: Any) -> bool:
    return len({value.shape for value in values if isinstance(value, torch.Tensor)}) > 1


@batched_gradients.compose(
    aten.hardshrink_backward.default,
    aten.rrelu_with_noise_backward.default,
    aten.silu_backward.default,
    aten.softplus_backward.default,
    when=_broadcasts,
)
def _in_one_shape(stock: Kernel, *values: Any) -> torch.Tensor:
    return stock(*_broadcast(*values))


def _broadcast(*values: Any) -> list[Any]:
    shape = torch.broadcast_shapes(*(v.shape for v in values if isinstance(v, torch.Tensor)))
    return [torch.expand_copy(v, shape) if isinstance(v, torch.Tensor) else v for v in values]


def _broadcasts_or_is_complex(*values: Any) -> bool:
    return _broadcasts(*values) or is_complex(*values)


@batched_gradients.compose(
    aten.sigmoid_backward.default, aten.tanh_backward.default, when=_broadcasts_or_is_complex
)
def _from_output(stock: Kernel, grad_output: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
    """torch_xla also leaves out the conjugate of a complex derivative."""
    return _in_one_shape(stock, grad_output, _conjugate(output) if output.is_complex() else output)


@spliced
def _conjugate(z: Array) -> Array:
    return jnp.conj(z)


jvp = Fix(
    "jvp",
    "`torch.func.jvp` fails on a write to a view, as in circular padding",
    dtypes=(torch.float32, torch.float64),
    example=lambda x: torch.func.jvp(lambda x: F.pad(x, (1, 2), "circular"), (x[2:],), (x[2:],)),
)


@jvp.wrap(aten._new_zeros_with_same_feature_meta.default)
def _new_tangent(self: torch.Tensor, other: torch.Tensor, self_num_batch_dims: int) -> torch.Tensor:
    """torch sizes it by the storage of `other`, which on the device is empty."""
    return other.new_zeros((*self.shape[:self_num_batch_dims], *other.shape))
