"""Elementwise arithmetic."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

import xla_ops
from torch_bridge._dispatch.dtypes import FLOATS, INTEGERS, NUMBERS
from torch_bridge._dispatch.examples import with_gradient
from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._dispatch.promotion import promoted, result_type, scaling, widened
from torch_bridge._fixes.arguments import aten, is_half, is_mixed, is_real
from torch_bridge._graph.plans import spliced
from torch_bridge._runtime import xla
from xla_ops import internal

mul = Fix("mul", "NaN or inf times False gives 0", example=lambda x: (x * (x > 2), x * 1e5))


def _is_half_or_mixed(*operands: torch.Tensor) -> bool:
    return is_mixed(*operands) or is_half(operands[0])  # a number may come first


# torch_xla is right for two 16-bit tensors, but traces three casts.
@mul.lower(aten.mul.Tensor, when=_is_half_or_mixed, spared=(torch.float32,))
def _mul(self: Array, other: Array) -> Array:
    if jnp.bool_ in (self.dtype, other.dtype):
        dtype = result_type(self, other)
        return xla_ops.multiply(
            *(v if v.dtype == jnp.bool_ else v.astype(dtype) for v in (self, other))
        )
    return scaling(_wide_product)(self, other)


def _wide_product(x: Array, y: Array) -> Array:
    (x, y), _ = internal.widen(x, y)
    return x * y


div = Fix(
    "div",
    "rounds a scalar to the tensor's dtype first; floors and truncates integers through float32; "
    "complex ÷ complex is real",
    dtypes=NUMBERS,
    example=lambda x: (
        x / 200_000,
        x.div(3, rounding_mode="floor"),
        x.div(3, rounding_mode="trunc"),
    ),
)
_DIVISIONS = {
    None: scaling(jnp.true_divide, inexact=True),
    "floor": scaling(xla_ops.floor_divide),
    "trunc": scaling(xla_ops.trunc_divide),
}


def _is_mixed_or_complex(self: torch.Tensor, other: torch.Tensor) -> bool:
    return is_mixed(self, other) or self.is_complex()


@div.lower(aten.div.Tensor, aten.div.Scalar, when=_is_mixed_or_complex)
@div.lower(aten.div.Tensor_mode)
def _div(self: Array, other: Array, rounding_mode: str | None = None) -> Array:
    return _DIVISIONS[rounding_mode](self, other)


floor_divide = Fix(
    "floor_divide",
    "takes integers through float32; inf // 3 is inf, not NaN",
    dtypes=NUMBERS,
    example=lambda x: x // 3,
)


@floor_divide.lower(aten.floor_divide.default)
def _floor_divide(self: Array, other: Array) -> Array:
    return _div(self, other, "floor")


remainder = Fix(
    "remainder",
    "0 % inf is NaN; mixed dtypes fail",
    dtypes=NUMBERS,
    example=lambda x: (x[3] % x[0, 3], x % 2.5),
)


@remainder.lower(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
@promoted
def _remainder(self: Array, other: Array) -> Array:
    return xla_ops.remainder(self, other)


power = Fix(
    "pow",
    "reads 6 bits of an integer exponent; mixed dtypes fail; (-inf) ** 0.5 is inf, not NaN",
    dtypes=NUMBERS,
    example=lambda x: (x**65, 0.5 ** x[3], x**0.5),
)


def _is_mixed_or_exact(self: torch.Tensor, exponent: torch.Tensor) -> bool:
    return is_mixed(self, exponent) or not self.is_floating_point()


@power.lower(aten.pow.Scalar, when=is_real)
@power.lower(aten.pow.Tensor_Tensor, when=_is_mixed_or_exact)
@promoted
def _pow(self: Array, exponent: Array) -> Array:
    return xla_ops.power(self, exponent)


_spliced_pow = spliced(_pow)


@power.compose(aten.pow.Tensor_Scalar, when=is_real)
def _pow_of_number(stock: Kernel, self: torch.Tensor, exponent: Any) -> torch.Tensor:
    if not self.is_floating_point():
        return _spliced_pow(self, exponent)
    if exponent in (0.5, -0.5) and self.dtype != torch.float16:  # the CPU's own special cases
        return self.sqrt() if exponent > 0 else self.rsqrt()
    return stock(self, exponent)


shift = Fix(
    "shift",
    "`>>` and `<<` go through floats or give the wrong dtype",
    dtypes=INTEGERS,
    example=lambda x: (
        x >> 1,
        x << 1,
        torch.bitwise_right_shift(x, 2),
        torch.bitwise_left_shift(x, 2),
    ),
)


@shift.lower(aten.__lshift__.Scalar, aten.__lshift__.Tensor, aten.bitwise_left_shift.Tensor)
@promoted
def _left_shift(self: Array, other: Array) -> Array:
    return jnp.left_shift(self, other)


@shift.lower(aten.__rshift__.Scalar, aten.__rshift__.Tensor, aten.bitwise_right_shift.Tensor)
@promoted
def _right_shift(self: Array, other: Array) -> Array:
    return jnp.right_shift(self, other)


lerp = Fix(
    "lerp",
    "invents or loses NaN at infinities; rounds the weight to 16 bits",
    dtypes=FLOATS,
    example=lambda x: torch.lerp(x, x.flip(0), 0.75),
)


@lerp.lower(aten.lerp.Scalar, aten.lerp.Tensor)
@widened
def _lerp(self: Array, end: Array, weight: Array) -> Array:
    return xla_ops.lerp(self, end, weight)


def _are_half_or_mixed(self: torch.Tensor, tensor1: torch.Tensor, tensor2: torch.Tensor) -> bool:
    return _is_half_or_mixed(self, tensor1, tensor2)


addcmul = Fix(
    "addcmul",
    "overflows float16 on the way; promotes 0-d tensors wrongly",
    dtypes=FLOATS,
    example=lambda x: torch.addcmul(x[2], x[2], x[2], value=1e-8),
)


@addcmul.lower(aten.addcmul.default, when=_are_half_or_mixed)
@widened
def _addcmul(self: Array, tensor1: Array, tensor2: Array, value: Array) -> Array:
    return self + value * tensor1 * tensor2


addcdiv = Fix(
    "addcdiv",
    "overflows float16 on the way",
    dtypes=FLOATS,
    example=lambda x: torch.addcdiv(x[3], x[3], x[2] * 100, value=1e5),
)


@addcdiv.lower(aten.addcdiv.default, when=_are_half_or_mixed)
@widened
def _addcdiv(self: Array, tensor1: Array, tensor2: Array, value: Array) -> Array:
    return self + value * tensor1 / tensor2


logit = Fix(
    "logit",
    "gives NaN for integers and float16 when `eps` is set",
    on_host=True,
    example=with_gradient(lambda x: torch.logit(x[1:], 0.2)),
)


@logit.lower(aten.logit.default)
def _logit(self: Array, eps: Array | None) -> Array:
    return xla_ops.logit(self.astype(result_type(self, inexact=True)), eps)


@logit.lower(aten.logit_backward.default)
def _logit_backward(grad_output: Array, self: Array, eps: Array | None) -> Array:
    @widened
    def gradient(grad: Array, x: Array, eps: Array) -> Array:
        low, outside = jnp.where(eps < 0, 0, eps), jnp.where(eps < 0, np.nan, 0)
        return jnp.where((x < low) | (x > 1 - low), outside, grad / jnp.abs(x * (1 - x)))

    return gradient(grad_output, self, jnp.asarray(-1.0) if eps is None else eps)


signbit = Fix("signbit", on_host=True, example=torch.signbit)


@signbit.lower(aten.signbit.default)
def _signbit(self: Array) -> Array:
    return xla_ops.signbit(self)


copysign = Fix("copysign", on_host=True, example=lambda x: x.copysign(x.flip(0)))


@copysign.lower(aten.copysign.Tensor)
def _copysign(self: Array, other: Array) -> Array:
    return promoted(xla_ops.copysign, inexact=True)(self, other)


nextafter = Fix("nextafter", on_host=True, dtypes=FLOATS, example=lambda x: x[2].nextafter(x[0]))


def _is_not_float64_on_tpu(self: torch.Tensor, other: torch.Tensor) -> bool:
    return xla.platform() != "tpu" or torch.result_type(self, other) != torch.float64


@nextafter.lower(aten.nextafter.default, when=_is_not_float64_on_tpu)
@promoted
def _nextafter(self: Array, other: Array) -> Array:
    return xla_ops.nextafter(self, other)


heaviside = Fix("heaviside", on_host=True, example=lambda x: x.heaviside(x.flip(0)))


@heaviside.lower(aten.heaviside.default)
def _heaviside(self: Array, values: Array) -> Array:
    return xla_ops.heaviside(self, values)


hypot = Fix("hypot", on_host=True, dtypes=FLOATS, example=lambda x: x.hypot(x.flip(1)))


@hypot.lower(aten.hypot.default, when=is_real)
@promoted
def _hypot(self: Array, other: Array) -> Array:
    return xla_ops.hypot(self, other)


logaddexp = Fix("logaddexp", on_host=True, dtypes=FLOATS, example=lambda x: x.logaddexp(x.flip(1)))


@logaddexp.lower(aten.logaddexp.default, when=is_real)
@promoted
def _logaddexp(self: Array, other: Array) -> Array:
    return xla_ops.logaddexp(self, other)


logaddexp2 = Fix(
    "logaddexp2", on_host=True, dtypes=FLOATS, example=lambda x: x.logaddexp2(x.flip(1))
)


@logaddexp2.lower(aten.logaddexp2.default, when=is_real)
@promoted
def _logaddexp2(self: Array, other: Array) -> Array:
    return xla_ops.logaddexp2(self, other)


bitwise = Fix(
    "bitwise",
    "`&`, `|` and `^` keep the dtype of their first operand",
    dtypes=INTEGERS,
    example=lambda x: ((x > 0) & x, (x > 0) | x, (x > 0) ^ 300),
)


@bitwise.lower(aten.bitwise_and.Tensor, when=is_mixed)
@promoted
def _bitwise_and(self: Array, other: Array) -> Array:
    return self & other


@bitwise.lower(aten.bitwise_or.Tensor, when=is_mixed)
@promoted
def _bitwise_or(self: Array, other: Array) -> Array:
    return self | other


@bitwise.lower(aten.bitwise_xor.Tensor, when=is_mixed)
@promoted
def _bitwise_xor(self: Array, other: Array) -> Array:
    return self ^ other


fmod = Fix(
    "fmod",
    "fails on a scalar beyond the dtype's range",
    dtypes=NUMBERS,
    example=lambda x: x[2].fmod(300),
)


def _is_mixed_or_on_tpu(self: torch.Tensor, other: object) -> bool:
    return is_mixed(self, other) or xla.platform() == "tpu"


@fmod.lower(aten.fmod.Scalar, aten.fmod.Tensor, when=_is_mixed_or_on_tpu)
@promoted
def _fmod(self: Array, other: Array) -> Array:
    operands, dtype = internal.widen(self, other)
    return internal.fmod(*operands).astype(dtype)
