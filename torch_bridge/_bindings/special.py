"""Special functions, and other elementwise ops that torch_xla runs on the host."""

import math
from functools import partial

import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_bridge._bindings.arguments import aten, is_real
from torch_bridge._dispatch.dtypes import FLOATS, WIDE_FLOATS
from torch_bridge._dispatch.fix import host_op
from torch_bridge._dispatch.promotion import widened
from xla_ops.internal import special

in_floats = partial(widened, inexact=True)

lgamma = host_op("lgamma", example=torch.lgamma)
digamma = host_op("digamma", example=torch.digamma)
polygamma = host_op("polygamma", example=lambda x: x[3].polygamma(2))


@lgamma.lower(aten.lgamma.default)
@in_floats
def _lgamma(self: Array) -> Array:
    return lax.lgamma(self)


@digamma.lower(aten.digamma.default)
@in_floats
def _digamma(self: Array) -> Array:
    return special.digamma(self)


@polygamma.lower(aten.polygamma.default)
@in_floats
def _polygamma(n: int, self: Array) -> Array:
    return special.polygamma(n, self)


exp2 = host_op("exp2", example=lambda x: x[3].exp2())
sinc = host_op("sinc", example=lambda x: (x[0] / 4).clamp(max=2).sinc())


@exp2.lower(aten.exp2.default, when=is_real)
@in_floats
def _exp2(self: Array) -> Array:
    return jnp.power(2, self)  # JAX's own `exp2` is not exact at whole numbers


@sinc.lower(aten.sinc.default, when=is_real)
@in_floats
def _sinc(self: Array) -> Array:
    return special.sinc(self)


bessel = host_op(
    "bessel",
    dtypes=FLOATS,
    example=lambda x: [getattr(torch.special, name)(x) for name in ("i0", "i0e", "i1", "i1e")],
)


@bessel.lower(aten.i0.default)
@in_floats
def _i0(self: Array) -> Array:
    return special.i0(self)


@bessel.lower(aten.special_i0e.default)
@in_floats
def _i0e(self: Array) -> Array:
    return lax.bessel_i0e(self)


@bessel.lower(aten.special_i1.default)
@in_floats
def _i1(self: Array) -> Array:
    return special.i1(self)


@bessel.lower(aten.special_i1e.default)
@in_floats
def _i1e(self: Array) -> Array:
    return lax.bessel_i1e(self)


erfcx = host_op("erfcx", dtypes=WIDE_FLOATS, example=torch.special.erfcx)
log_ndtr = host_op("log_ndtr", dtypes=WIDE_FLOATS, example=torch.special.log_ndtr)
ndtri = host_op("ndtri", dtypes=WIDE_FLOATS, example=lambda x: torch.special.ndtri(x / 8))


@erfcx.lower(aten.special_erfcx.default)
@in_floats
def _erfcx(self: Array) -> Array:
    return special.erfcx(self)


@log_ndtr.lower(aten.special_log_ndtr.default)
@in_floats
def _log_ndtr(self: Array) -> Array:
    return special.log_ndtr(self)


@ndtri.lower(aten.special_ndtri.default)
@in_floats
def _ndtri(self: Array) -> Array:
    return special.ndtri(self)


entr = host_op("entr", example=torch.special.entr)
xlog1py = host_op("xlog1py", example=lambda x: torch.special.xlog1py(x[3], x))


@entr.lower(aten.special_entr.default)
@in_floats
def _entr(self: Array) -> Array:
    return special.entr(self)


@xlog1py.lower(aten.special_xlog1py.default)
@in_floats
def _xlog1py(self: Array, other: Array) -> Array:
    return special.xlog1py(self, other)


round_ = host_op("round", dtypes=FLOATS, example=lambda x: x.round(decimals=-1))


@round_.lower(aten.round.decimals)
@widened
def _round(self: Array, decimals: int) -> Array:
    # The barrier keeps XLA from dividing by way of an inexact reciprocal.
    scale = lax.optimization_barrier(jnp.asarray(10.0 ** abs(decimals), self.dtype))
    return jnp.round(self * scale) / scale if decimals >= 0 else jnp.round(self / scale) * scale


frexp = host_op("frexp", dtypes=FLOATS, example=torch.frexp)


@frexp.lower(aten.frexp.Tensor)
def _frexp(self: Array) -> tuple[Array, Array]:
    fraction, exponent = jnp.frexp(self.astype(jnp.promote_types(self.dtype, jnp.float32)))
    return fraction.astype(self.dtype), exponent


angle = host_op("angle", dtypes=(*FLOATS, torch.complex64), example=lambda x: x[2:].angle())


@angle.lower(aten.angle.default)
def _angle(self: Array) -> Array:
    return jnp.angle(self) if jnp.iscomplexobj(self) else _angle_of_real(self)


@in_floats
def _angle_of_real(x: Array) -> Array:
    return jnp.where(jnp.isnan(x), x, jnp.where(x < 0, math.pi, 0))
