"""Activations. Their backward ops are the derivatives of the JAX functions."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import torch
import torch.nn.functional as F
from jax import Array

import xla_ops
from torch_bridge._bindings.arguments import is_float16
from torch_bridge._bindings.gradients import backward_of
from torch_bridge._bindings.promotion import widened
from torch_bridge._edges import with_gradient
from torch_bridge._registry import FLOATS, NUMBERS, Fix


def _bind(
    name: str, fault: str, example: Callable[[torch.Tensor], torch.Tensor], **when: Any
) -> None:
    fix, fn = Fix(name, fault, FLOATS, with_gradient(example)), getattr(xla_ops, name)
    fix.lower(**when)(fn)
    fix.lower(f"{name}_backward", **when)(backward_of(fn))


_bind("hardtanh", "has a gradient on its bounds, and so has `relu6`", lambda x: F.relu6(x[1:]))
_bind("hardsigmoid", "has a gradient on its bounds", F.hardsigmoid)
_bind("hardswish", "its gradient is wrong at ±3 and at NaN", lambda x: F.hardswish(x[1:]))
_bind("softshrink", "turns NaN into 0", lambda x: F.softshrink(x[0]))

relu = Fix(
    "relu",
    "`threshold` replaces NaN; the gradient at NaN is 0; the CPU plugin drops NaN",
    NUMBERS,
    lambda x: (with_gradient(F.relu)(x), F.threshold(x, 1, 5)),
)
relu.lower()(xla_ops.relu)
relu.lower("threshold")(xla_ops.threshold)
relu.lower("threshold_backward")(widened(lambda grad, x, bound: jnp.where(x <= bound, 0, grad)))

leaky_relu = Fix(
    "leaky_relu", "rounds its slope to float16", FLOATS, lambda x: F.leaky_relu(x, 1e-9)
)
leaky_relu.lower(when=is_float16)(xla_ops.leaky_relu)
leaky_relu.lower("leaky_relu_backward", when=is_float16)(
    lambda grad, x, slope, _is_result: backward_of(xla_ops.leaky_relu)(grad, x, slope)
)

elu = Fix(
    "elu",
    "its gradient below 0 is wrong, and so are those of `selu` and `celu`",
    FLOATS,
    lambda x: [with_gradient(fn)(x[1:]) for fn in (F.elu, F.selu, F.celu)],
)
elu.lower("celu")(xla_ops.celu)
elu.lower("selu")(xla_ops.selu)
elu.use_torch_autograd("selu")


@elu.lower()
def _elu(x: Array, alpha: Array, scale: Array, input_scale: Array) -> Array:
    return xla_ops.elu(x, alpha, scale=scale, input_scale=input_scale)


@elu.lower("elu_backward")
def _elu_backward(
    grad: Array, alpha: Array, scale: Array, input_scale: Array, is_result: bool, x: Array
) -> Array:
    if not is_result:
        return backward_of(_elu)(grad, x, alpha, scale, input_scale)
    from_result = widened(
        lambda g, y: g * jnp.where(y <= 0, input_scale * (y + alpha * scale), scale)
    )
    return from_result(grad, x)


logsigmoid = Fix("logsigmoid", "gives NaN at infinities", FLOATS, with_gradient(F.logsigmoid))
# The second result is a buffer for the CPU's backward pass, which ours does not need.
logsigmoid.lower("log_sigmoid_forward")(lambda x: (xla_ops.log_sigmoid(x), jnp.zeros(0, x.dtype)))
logsigmoid.lower("log_sigmoid_backward")(
    lambda grad, x, _buffer: backward_of(xla_ops.log_sigmoid)(grad, x)
)

Fix("gelu", "does not fall to 0 far below 0", FLOATS, lambda x: F.gelu(x[1:] * 100)).lower()(
    lambda x, approximate: xla_ops.gelu(x, approximate=approximate == "tanh")
)
