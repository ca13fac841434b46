"""Special and transcendental functions."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax, scipy

from torch_bridge._dispatch.dtypes import FLOATS, WIDE_FLOATS
from torch_bridge._dispatch.fix import Fix, Kernel, host_op
from torch_bridge._dispatch.promotion import result_type, widened
from torch_bridge._fixes.arguments import aten, is_mixed, is_real
from torch_bridge._graph.plans import spliced
from torch_bridge._graph.scalars import Number
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime.transforms import in_forward_mode
from xla_ops.internal import special


def _in_floats(function: Callable[..., Array]) -> Callable[..., Array]:
    """`function` as a binding. Its parameters have the op's order, but not its names."""
    return widened(lambda *values: function(*values), inexact=True)


lgamma = host_op("lgamma", example=torch.lgamma)
digamma = host_op("digamma", example=torch.digamma)
polygamma = host_op("polygamma", example=lambda x: x[3].polygamma(2))
exp2 = host_op("exp2", example=lambda x: x[3].exp2())
sinc = host_op("sinc", example=lambda x: (x[0] / 4).masked_fill(x[0] > 8, 2).sinc())
bessel = host_op(
    "bessel",
    dtypes=FLOATS,
    example=lambda x: [getattr(torch.special, name)(x) for name in ("i0", "i0e", "i1", "i1e")],
)
erfcx = host_op("erfcx", dtypes=WIDE_FLOATS, example=torch.special.erfcx)
log_ndtr = host_op("log_ndtr", dtypes=WIDE_FLOATS, example=torch.special.log_ndtr)
ndtri = host_op("ndtri", dtypes=WIDE_FLOATS, example=lambda x: torch.special.ndtri(x / 8))
entr = host_op("entr", example=torch.special.entr)
xlog1py = host_op("xlog1py", example=lambda x: torch.special.xlog1py(x[3], x))

lgamma.lower(aten.lgamma.default)(_in_floats(lax.lgamma))
digamma.lower(aten.digamma.default)(_in_floats(special.digamma))
polygamma.lower(aten.polygamma.default)(_in_floats(special.polygamma))
# JAX's own `exp2` is not exact at whole numbers.
exp2.lower(aten.exp2.default, when=is_real)(_in_floats(partial(jnp.power, 2)))
sinc.lower(aten.sinc.default, when=is_real)(_in_floats(jnp.sinc))
bessel.lower(aten.i0.default)(_in_floats(scipy.special.i0))
bessel.lower(aten.special_i0e.default)(_in_floats(lax.bessel_i0e))
bessel.lower(aten.special_i1.default)(_in_floats(scipy.special.i1))
bessel.lower(aten.special_i1e.default)(_in_floats(lax.bessel_i1e))
erfcx.lower(aten.special_erfcx.default)(_in_floats(special.erfcx))
log_ndtr.lower(aten.special_log_ndtr.default)(_in_floats(special.log_ndtr))
ndtri.lower(aten.special_ndtri.default)(_in_floats(scipy.special.ndtri))
entr.lower(aten.special_entr.default)(_in_floats(special.entr))
xlog1py.lower(aten.special_xlog1py.default)(_in_floats(special.xlog1py))

round_ = host_op("round", dtypes=FLOATS, example=lambda x: x.round(decimals=-1))


@round_.lower(aten.round.decimals)
@widened
def _round(self: Array, decimals: Array) -> Array:
    count = int(math.log10(jnp.finfo(self.dtype).max)) + 1
    powers = jnp.asarray([*(10.0**k for k in range(count)), math.inf], self.dtype)
    place = jnp.minimum(abs(decimals), count).astype(jnp.int32)
    scale = lax.dynamic_index_in_dim(powers, place, keepdims=False)
    return jnp.where(
        decimals >= 0, jnp.round(self * scale) / scale, jnp.round(self / scale) * scale
    )


frexp = host_op("frexp", dtypes=FLOATS, example=torch.frexp)


@frexp.lower(aten.frexp.Tensor)
def _frexp(self: Array) -> tuple[Array, Array]:
    fraction, exponent = jnp.frexp(self.astype(jnp.promote_types(self.dtype, jnp.float32)))
    return fraction.astype(self.dtype), exponent


angle = host_op("angle", dtypes=(*FLOATS, torch.complex64), example=lambda x: x[2:].angle())


@angle.lower(aten.angle.default)
def _angle(self: Array) -> Array:
    return jnp.angle(self) if jnp.iscomplexobj(self) else _angle_of_real(self)


@_in_floats
def _angle_of_real(x: Array) -> Array:
    return jnp.where(jnp.isnan(x), x, jnp.where(x < 0, math.pi, 0))


atan2 = Fix(
    "atan2", "promotes mixed dtypes wrongly", example=lambda x: x[3].atan2(x[2, 0].double())
)
xlogy = Fix("xlogy", "fails on scalars and mixed dtypes", example=lambda x: x[3].xlogy(2.5))
erfc = Fix("erfc", "fails on integers", example=lambda x: x[3].erfc())
erfinv = Fix("erfinv", "fails on integers", example=lambda x: x[3].erfinv())


def _is_not_one_float(*operands: Any) -> bool:
    return is_mixed(*operands) or not (operands[0].is_floating_point() or operands[0].is_complex())


@atan2.compose(aten.atan2.default, when=_is_not_one_float)
@xlogy.compose(aten.xlogy.Tensor, when=_is_not_one_float)
@erfc.compose(aten.erfc.default, when=_is_not_one_float)
@erfinv.compose(aten.erfinv.default, when=_is_not_one_float)
def _on_floats(stock: Kernel, *operands: Any) -> torch.Tensor:
    """torch_xla's own kernel, on operands that are already of the result's dtype."""
    return stock(*_to_common_float(*operands))


@spliced
def _to_common_float(*operands: Array) -> list[Array]:
    return [x.astype(result_type(*operands, inexact=True)) for x in operands]


bool_input = Fix(
    "bool_input",
    "`exp`, `sin`, `sqrt` and other float functions fail on bool, or return it",
    dtypes=(torch.bool,),
    example=lambda x: (x.asin(), x.exp(), x.sigmoid()),
)


@bool_input.wrap(
    aten.acos.default,
    aten.acosh.default,
    aten.asin.default,
    aten.asinh.default,
    aten.atan.default,
    aten.atanh.default,
    aten.cos.default,
    aten.cosh.default,
    aten.erf.default,
    aten.exp.default,
    aten.expm1.default,
    aten.reciprocal.default,
    aten.rsqrt.default,
    aten.sigmoid.default,
    aten.sin.default,
    aten.sinh.default,
    aten.sqrt.default,
    aten.tan.default,
    aten.tanh.default,
)
def _of_bool(stock: Kernel, self: torch.Tensor) -> torch.Tensor:
    return stock(self.to(torch.get_default_dtype()) if self.dtype == torch.bool else self)


functionalization = Fix(
    "functionalization",
    "`polygamma_` and `special.zeta` of a number fail; so do `lerp_` and `quantile` under `jvp`",
    dtypes=(torch.float32, torch.float64),
    example=lambda x: torch.func.jvp(lambda x: x.clone().lerp_(-x, x), (x[3],), (x[3],)),
)


@functionalization.wrap(aten.lerp_.Tensor, key="Functionalize")
def _lerp_(
    stock: Kernel, self: torch.Tensor, end: torch.Tensor, weight: torch.Tensor
) -> torch.Tensor:
    """Functionalization's check of the shapes prints a tensor, which forward mode forbids there."""
    if in_forward_mode() and is_on_xla(self):
        return self.copy_(torch.lerp(self, end, weight))
    return stock(self, end, weight)


@functionalization.wrap(aten.polygamma_.default, key="Functionalize")
def _polygamma_(stock: Kernel, self: torch.Tensor, n: int) -> torch.Tensor:
    """The one in-place op that has no functional form on record."""
    return torch.polygamma(n, self, out=self) if is_on_xla(self) else stock(self, n)


@functionalization.compose(aten.special_zeta.self_scalar)
def _zeta_of_number(self: Number, other: torch.Tensor) -> torch.Tensor:
    """torch would put the result where the first operand is, which for a number is the host."""
    return torch.special.zeta(other.new_full((), self, dtype=torch.result_type(1.0, other)), other)
