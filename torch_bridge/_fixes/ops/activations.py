"""Activations. Their backward ops are the derivatives of the JAX functions."""

import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from jax import Array, lax

import xla_ops
from torch_bridge._dispatch.dtypes import FLOATS, NUMBERS, WIDE_FLOATS
from torch_bridge._dispatch.examples import with_gradient
from torch_bridge._dispatch.fix import Fix, host_op
from torch_bridge._dispatch.kernels import torch_autograd
from torch_bridge._dispatch.promotion import promoted, widened
from torch_bridge._fixes.arguments import aten, is_float16
from torch_bridge._fixes.ops.backward import elementwise_backward
from xla_ops.internal import gelu_slope

hardtanh = Fix(
    "hardtanh",
    "has a gradient on its bounds, and so has `relu6`",
    dtypes=FLOATS,
    example=with_gradient(lambda x: F.relu6(x[1:])),
)


@hardtanh.lower(aten.hardtanh.default)
def _hardtanh(self: Array, min_val: Array, max_val: Array) -> Array:
    return xla_ops.hardtanh(self, min_val, max_val)


@hardtanh.lower(aten.hardtanh_backward.default)
def _hardtanh_backward(grad_output: Array, self: Array, min_val: Array, max_val: Array) -> Array:
    return elementwise_backward(_hardtanh, grad_output, self, min_val, max_val)


hardsigmoid = Fix(
    "hardsigmoid",
    "has a gradient on its bounds",
    dtypes=FLOATS,
    example=with_gradient(F.hardsigmoid),
)


@hardsigmoid.lower(aten.hardsigmoid.default)
def _hardsigmoid(self: Array) -> Array:
    return xla_ops.hardsigmoid(self)


@hardsigmoid.lower(aten.hardsigmoid_backward.default)
def _hardsigmoid_backward(grad_output: Array, self: Array) -> Array:
    """The CPU's slope is 1 / 6 in float32, whatever the dtype."""
    gradient = elementwise_backward(_hardsigmoid, grad_output, self)
    return gradient * (6 * float(np.float32(1 / 6))) if self.dtype == np.float64 else gradient


hardswish = Fix(
    "hardswish",
    "its gradient is wrong at ±3 and at NaN",
    dtypes=FLOATS,
    example=with_gradient(lambda x: F.hardswish(x[1:])),
)


@hardswish.lower(aten.hardswish.default)
def _hardswish(self: Array) -> Array:
    return xla_ops.hardswish(self)


@hardswish.lower(aten.hardswish_backward.default)
def _hardswish_backward(grad_output: Array, self: Array) -> Array:
    return elementwise_backward(_hardswish, grad_output, self)


softshrink = Fix(
    "softshrink",
    "turns NaN into 0",
    dtypes=FLOATS,
    example=with_gradient(lambda x: F.softshrink(x[0])),
)


@softshrink.lower(aten.softshrink.default)
def _softshrink(self: Array, lambd: Array) -> Array:
    return xla_ops.softshrink(self, lambd)


@softshrink.lower(aten.softshrink_backward.default)
def _softshrink_backward(grad_output: Array, self: Array, lambd: Array) -> Array:
    return elementwise_backward(_softshrink, grad_output, self, lambd)


relu = Fix(
    "relu",
    "`threshold` replaces NaN; the gradient at NaN is 0; the CPU plugin drops NaN",
    dtypes=NUMBERS,
    example=lambda x: (with_gradient(F.relu)(x), F.threshold(x, 1, 5)),
)


@relu.lower(aten.relu.default)
def _relu(self: Array) -> Array:
    return xla_ops.relu(self)


@relu.lower(aten.threshold.default)
def _threshold(self: Array, threshold: Array, value: Array) -> Array:
    return xla_ops.threshold(self, threshold, value)


@relu.lower(aten.threshold_backward.default)
@widened
def _threshold_backward(grad_output: Array, self: Array, threshold: Array) -> Array:
    return jnp.where(self <= threshold, 0, grad_output)


leaky_relu = Fix(
    "leaky_relu",
    "rounds its slope to float16",
    dtypes=FLOATS,
    example=lambda x: F.leaky_relu(x, 1e-9),
)


@leaky_relu.lower(aten.leaky_relu.default, when=is_float16)
def _leaky_relu(self: Array, negative_slope: Array) -> Array:
    return xla_ops.leaky_relu(self, negative_slope)


def _is_float16_or_batched(grad_output: torch.Tensor, self: torch.Tensor) -> bool:
    return is_float16(grad_output) or grad_output.shape != self.shape


@leaky_relu.lower(aten.leaky_relu_backward.default, when=_is_float16_or_batched)
def _leaky_relu_backward(
    grad_output: Array, self: Array, negative_slope: Array, _self_is_result: bool
) -> Array:
    return elementwise_backward(_leaky_relu, grad_output, self, negative_slope)


elu = Fix(
    "elu",
    "its gradient below 0 is wrong, and so are those of `selu` and `celu`",
    dtypes=FLOATS,
    example=lambda x: [with_gradient(fn)(x[1:]) for fn in (F.elu, F.selu, F.celu)],
)
elu.wrap(aten.selu.default, key="AutogradXLA")(torch_autograd)


@elu.lower(aten.celu.default)
def _celu(self: Array, alpha: Array) -> Array:
    return xla_ops.celu(self, alpha)


@elu.lower(aten.elu.default)
def _elu(self: Array, alpha: Array, scale: Array, input_scale: Array) -> Array:
    return xla_ops.elu(self, alpha, scale=scale, input_scale=input_scale)


@elu.lower(aten.elu_backward.default)
def _elu_backward(
    grad_output: Array,
    alpha: Array,
    scale: Array,
    input_scale: Array,
    is_result: bool,
    self_or_result: Array,
) -> Array:
    if not is_result:
        return elementwise_backward(_elu, grad_output, self_or_result, alpha, scale, input_scale)

    @widened
    def from_result(grad: Array, result: Array) -> Array:
        return grad * jnp.where(result <= 0, input_scale * (result + alpha * scale), scale)

    return from_result(grad_output, self_or_result)


logsigmoid = Fix(
    "logsigmoid", "gives NaN at infinities", dtypes=FLOATS, example=with_gradient(F.logsigmoid)
)


@logsigmoid.lower(aten.log_sigmoid_forward.default)
def _log_sigmoid_forward(self: Array) -> tuple[Array, Array]:
    # The second result is a buffer for the CPU's backward pass, which ours does not need.
    return xla_ops.log_sigmoid(self), jnp.zeros(0, self.dtype)


@logsigmoid.lower(aten.log_sigmoid_backward.default)
def _log_sigmoid_backward(grad_output: Array, self: Array, _buffer: Array) -> Array:
    return elementwise_backward(xla_ops.log_sigmoid, grad_output, self)


gelu = Fix(
    "gelu",
    "does not fall to 0 far below 0; the tanh form's float16 gradient is NaN from 256 up",
    dtypes=FLOATS,
    example=lambda x: (F.gelu(x[1:] * 100), with_gradient(torch.nn.GELU("tanh"))(x[2, :3])),
)


@gelu.lower(aten.gelu.default)
def _gelu(self: Array, approximate: str) -> Array:
    return xla_ops.gelu(self, approximate=approximate == "tanh")


@gelu.lower(aten.gelu_backward.default)
@widened
def _gelu_backward(grad_output: Array, self: Array, approximate: str) -> Array:
    return grad_output * gelu_slope(self, approximate == "tanh")


glu = host_op("glu", dtypes=FLOATS, example=with_gradient(F.glu))


@glu.lower(aten.glu_backward.default)
@widened
def _glu_backward(grad_output: Array, self: Array, dim: int) -> Array:
    values, gates = jnp.split(self, 2, dim)
    share = lax.logistic(gates)
    return jnp.concatenate([share * grad_output, (1 - share) * share * values * grad_output], dim)


prelu = Fix(
    "prelu",
    "fails under `vmap` and `jacrev`",
    dtypes=WIDE_FLOATS,
    example=lambda x: torch.func.vmap(F.prelu, (0, None))(x[2:].view(2, 1, 3, 2), x[3, :3]),
)


@prelu.lower(aten._prelu_kernel.default)
@promoted
def _prelu(self: Array, weight: Array) -> Array:
    return jnp.where(self > 0, self, weight * self)


@prelu.lower(aten._prelu_kernel_backward.default)
@promoted
def _prelu_backward(grad_output: Array, self: Array, weight: Array) -> tuple[Array, Array]:
    grad, x, weight = jnp.broadcast_arrays(grad_output, self, weight)
    return jnp.where(x > 0, grad, weight * grad), jnp.where(x > 0, 0, x * grad)
