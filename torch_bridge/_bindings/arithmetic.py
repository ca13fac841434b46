"""Elementwise arithmetic."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

import xla_ops
from torch_bridge import _runtime
from torch_bridge._bindings.arguments import is_half, is_mixed, is_real
from torch_bridge._bindings.promotion import promoted, result_type, scaling, widened
from torch_bridge._edges import with_gradient
from torch_bridge._kernel import Kernel, spliced
from torch_bridge._registry import FLOATS, INTEGERS, NUMBERS, REALS, Fix

ON_HOST = "runs on the host"

mul = Fix("mul", "NaN or inf times False gives 0", REALS, lambda x: (x * (x > 2), x * 1e5))


@mul.lower("mul.Tensor", when=is_mixed)
def _mul(x: Array, y: Array) -> Array:
    if jnp.bool_ in (x.dtype, y.dtype):
        dtype = result_type(x, y)
        return xla_ops.multiply(*(v if v.dtype == jnp.bool_ else v.astype(dtype) for v in (x, y)))
    return scaling(jnp.multiply)(x, y)


div = Fix(
    "div",
    "rounds a scalar to the tensor's dtype first; floors and truncates integers through float32",
    NUMBERS,
    lambda x: (x / 200_000, x.div(3, rounding_mode="floor"), x.div(3, rounding_mode="trunc")),
)
_DIVISIONS = {
    None: scaling(jnp.true_divide, inexact=True),
    "floor": scaling(xla_ops.floor_divide),
    "trunc": scaling(xla_ops.trunc_divide),
}
div.lower("div.Tensor", "div.Scalar", when=is_mixed)(_DIVISIONS[None])
div.lower("div.Tensor_mode")(lambda x, y, rounding: _DIVISIONS[rounding](x, y))

Fix(
    "floor_divide",
    "takes integers through float32; inf // 3 is inf, not NaN",
    NUMBERS,
    lambda x: x // 3,
).lower()(_DIVISIONS["floor"])

Fix(
    "remainder",
    "0 % inf is NaN; mixed dtypes fail",
    NUMBERS,
    lambda x: (x[3] % x[0, 3], x % 2.5),
).lower("remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor")(
    promoted(xla_ops.remainder)
)

power = Fix(
    "pow",
    "reads 6 bits of an integer exponent; mixed dtypes fail; (-inf) ** 0.5 is inf, not NaN",
    NUMBERS,
    lambda x: (x**65, 0.5 ** x[3], x**0.5),
)
_power = promoted(xla_ops.power)
_spliced_power = spliced(_power)
power.lower("pow.Scalar", when=is_real)(_power)
power.lower("pow.Tensor_Tensor", when=lambda x, y: is_mixed(x, y) or not x.is_floating_point())(
    _power
)


@power.compose("pow.Tensor_Scalar", when=is_real)
def _power_of_number(stock: Kernel, x: torch.Tensor, exponent: Any) -> torch.Tensor:
    if not x.is_floating_point():
        return _spliced_power(x, exponent)
    if exponent in (0.5, -0.5) and x.dtype != torch.float16:  # the CPU's own special cases
        return x.sqrt() if exponent > 0 else x.rsqrt()
    return stock(x, exponent)


shift = Fix(
    "shift",
    "`>>` and `<<` go through floats or give the wrong dtype",
    INTEGERS,
    lambda x: (x >> 1, x << 1, torch.bitwise_right_shift(x, 2), torch.bitwise_left_shift(x, 2)),
)
shift.lower("__lshift__.Scalar", "__lshift__.Tensor", "bitwise_left_shift.Tensor")(
    promoted(jnp.left_shift)
)
shift.lower("__rshift__.Scalar", "__rshift__.Tensor", "bitwise_right_shift.Tensor")(
    promoted(jnp.right_shift)
)

Fix(
    "lerp",
    "invents or loses NaN at infinities; rounds the weight to 16 bits",
    FLOATS,
    lambda x: torch.lerp(x, x.flip(0), 0.75),
).lower("lerp.Scalar", "lerp.Tensor")(widened(xla_ops.lerp))


def _half_or_mixed(x: torch.Tensor, a: torch.Tensor, b: torch.Tensor, value: Any) -> bool:
    return is_half(x) or is_mixed(x, a, b)


Fix(
    "addcmul",
    "overflows float16 on the way; promotes 0-d tensors wrongly",
    FLOATS,
    lambda x: torch.addcmul(x[2], x[2], x[2], value=1e-8),
).lower(when=_half_or_mixed)(widened(lambda x, a, b, value: x + value * a * b))

Fix(
    "addcdiv",
    "overflows float16 on the way",
    FLOATS,
    lambda x: torch.addcdiv(x[3], x[3], x[2] * 100, value=1e5),
).lower(when=_half_or_mixed)(widened(lambda x, a, b, value: x + value * a / b))

logit = Fix(
    "logit",
    "gives NaN for integers and float16 when `eps` is set; its gradient runs on the host",
    REALS,
    with_gradient(lambda x: torch.logit(x[1:], 0.2)),
)
logit.lower()(lambda x, eps: xla_ops.logit(x.astype(result_type(x, inexact=True)), eps))


@logit.lower("logit_backward")
def _logit_backward(grad: Array, x: Array, eps: Array | None) -> Array:
    margin = jnp.asarray(-1.0) if eps is None else eps

    def gradient(grad: Array, x: Array, eps: Array) -> Array:
        low, outside = jnp.where(eps < 0, 0, eps), jnp.where(eps < 0, np.nan, 0)
        return jnp.where((x < low) | (x > 1 - low), outside, grad / jnp.abs(x * (1 - x)))

    return widened(gradient)(grad, x, margin)


Fix("signbit", ON_HOST, REALS, torch.signbit).lower()(xla_ops.signbit)
Fix("copysign", ON_HOST, REALS, lambda x: x.copysign(x.flip(0))).lower("copysign.Tensor")(
    promoted(xla_ops.copysign, inexact=True)
)
Fix("nextafter", ON_HOST, FLOATS, lambda x: x[2].nextafter(x[0])).lower(
    when=lambda x, y: _runtime.platform() != "tpu" or torch.result_type(x, y) != torch.float64
)(promoted(xla_ops.nextafter))
Fix("heaviside", ON_HOST, REALS, lambda x: x.heaviside(x.flip(0))).lower()(xla_ops.heaviside)


def _bind_pairwise(name: str) -> None:
    fix = Fix(name, ON_HOST, FLOATS, lambda x: getattr(x, name)(x.flip(1)))
    fix.lower(when=is_real)(promoted(getattr(xla_ops, name)))


for _name in ("hypot", "logaddexp", "logaddexp2"):
    _bind_pairwise(_name)
