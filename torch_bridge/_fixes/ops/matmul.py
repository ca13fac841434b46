"""Matrix products: `alpha` and `beta`, and the CPU plugin's float16 sums.

A product of two matrices stays torch_xla's, so that its precision setting holds.
"""

from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from torch_bridge._dispatch.dtypes import FLOATS, NUMBERS
from torch_bridge._dispatch.fix import Fix, Kernel, host_op
from torch_bridge._dispatch.promotion import widened
from torch_bridge._fixes.arguments import aten, is_float16, is_floating, is_mixed
from torch_bridge._graph.plans import spliced
from torch_bridge._graph.scalars import Number
from torch_bridge._runtime import xla
from torch_bridge._runtime.dispatcher import tree_map_only, with_views

NARROW_SUM = "sums float16 in float16 on the CPU plugin"


def sums_in_float16(x: torch.Tensor, /) -> bool:
    """The CPU plugin does. The CPU sums in float32, as a TPU's matrix unit does."""
    return is_float16(x) and xla.platform() == "cpu"


def in_float32(stock: Kernel, *values: Any) -> Any:
    results = stock(*tree_map_only(torch.Tensor, torch.Tensor.float, values))
    return tree_map_only(torch.Tensor, torch.Tensor.half, results)


def long_rows(x: torch.Tensor) -> torch.Tensor:
    """Each row starts with 2048, to which float16 cannot add the ones that follow."""
    return x.new_ones(256, 256).masked_fill(torch.arange(256, device=x.device) == 0, 2048)


matmul = Fix(
    "matmul",
    NARROW_SUM,
    dtypes=(torch.float16,),
    example=lambda x: long_rows(x) @ x.new_ones(256, 256).tril(),
)
matmul.compose(
    aten.mm.default, aten.bmm.default, when=sums_in_float16, spared=(torch.float32, torch.bfloat16)
)(in_float32)

addmm = Fix(
    "addmm",
    NARROW_SUM,
    on_host=True,
    dtypes=FLOATS,
    example=lambda x: (
        torch.addmm(x[0, :2], x[2:], x[2:].T, beta=0, alpha=1 / 64),
        torch.addmm(x[3, 2], long_rows(x), x.new_ones(256, 256).tril()),
    ),
)
baddbmm = Fix(
    "baddbmm",
    "`beta=0` keeps NaN; overflows float16 before `alpha` applies",
    dtypes=FLOATS,
    example=lambda x: torch.baddbmm(x[0, :2], x[None, 2:], x[2:].T[None], beta=0, alpha=1 / 64),
)


addmv = host_op(
    "addmv", dtypes=NUMBERS, example=lambda x: torch.addmv(x[0, :2], x[2:], x[3], beta=0, alpha=2)
)
addbmm = host_op(
    "addbmm", dtypes=FLOATS, example=lambda x: torch.addbmm(x[3, :1], x[None, 3:], x.T[None, :, 3:])
)
vdot = host_op("vdot", dtypes=(*NUMBERS, torch.complex64), example=lambda x: x[3].vdot(x[3]))
cross = host_op("cross", dtypes=NUMBERS, example=lambda x: torch.linalg.cross(x[3, :3], x[3, 3:]))


@addmv.lower(aten.addmv.default)
@widened
def _addmv(self: Array, mat: Array, vec: Array, beta: Array, alpha: Array) -> Array:
    product = alpha * (mat * vec).sum(1, mat.dtype)
    return jnp.where(beta == 0, product, product + beta * self)


def _in_inference_mode(x: torch.Tensor) -> torch.Tensor:
    row = x[3].clone()
    with torch.inference_mode():
        return torch.addr(row, row, row, beta=2)


addr = Fix("addr", "fails under `inference_mode`", dtypes=FLOATS, example=_in_inference_mode)


@addr.lower(aten.addr.default, when=is_floating)
@widened
def _addr(self: Array, vec1: Array, vec2: Array, beta: Array, alpha: Array) -> Array:
    product = alpha * vec1[:, None] * vec2
    return jnp.where(beta == 0, product, product + beta * self)


def _are_alike_floats(self: torch.Tensor, batch1: torch.Tensor, batch2: torch.Tensor) -> bool:
    return self.is_floating_point() and not is_mixed(self, batch1, batch2)


@addbmm.compose(aten.addbmm.default, when=_are_alike_floats)
@with_views
def _addbmm(
    self: torch.Tensor, batch1: torch.Tensor, batch2: torch.Tensor, beta: Number, alpha: Number
) -> torch.Tensor:
    return _add_product(self, batch1.transpose(0, 1).flatten(1), batch2.flatten(0, 1), beta, alpha)


@vdot.lower(aten.vdot.default)
@widened
def _vdot(self: Array, other: Array) -> Array:
    return (self.conj() * other).sum()


@cross.lower(aten.linalg_cross.default)
@widened
def _linalg_cross(self: Array, other: Array, dim: int) -> Array:
    return jnp.cross(self, other, axis=dim)


def _is_scaled_or_narrow(self: torch.Tensor, beta: Number, alpha: Number) -> bool:
    return beta != 1 or alpha != 1 or sums_in_float16(self)


@addmm.compose(aten.addmm.default, when=_is_scaled_or_narrow)
@baddbmm.compose(aten.baddbmm.default, when=_is_scaled_or_narrow)
def _add_product(
    self: torch.Tensor, left: torch.Tensor, right: torch.Tensor, /, beta: Number, alpha: Number
) -> torch.Tensor:
    multiply = torch.mm if left.ndim == 2 else torch.bmm
    # `alpha` is often there to bring a product back into float16's range.
    product = multiply(left.float(), right.float()) if is_float16(left) else multiply(left, right)
    result = _scale(product, alpha) if beta == 0 else _scale_and_add(product, alpha, self, beta)
    return result.to(left.dtype)


@spliced
@widened
def _scale(product: Array, alpha: Array) -> Array:
    return alpha * product


@spliced
@widened
def _scale_and_add(product: Array, alpha: Array, x: Array, beta: Array) -> Array:
    return alpha * product + beta * x
