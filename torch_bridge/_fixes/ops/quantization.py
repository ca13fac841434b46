"""Fake quantization, as quantization-aware training uses it.

Each op is intercepted, because whether the CPU takes a call depends on the values of its zero
points, and because a zero point or a range that changes must not compile again.
"""

from typing import Any

import torch

from torch_bridge._dispatch.dtypes import FLOATS, HALVES
from torch_bridge._dispatch.examples import with_gradient
from torch_bridge._dispatch.fix import Kernel, host_op
from torch_bridge._fixes.arguments import aten
from torch_bridge._fixes.ops.host_bound import holds_floats, is_plain, is_refused_half
from torch_bridge._graph.plans import spliced
from torch_bridge._graph.splice import is_on_xla
from xla_ops.internal import quantization

Tensor = torch.Tensor

_quantized = spliced(quantization.fake_quantize, static=["axis"])
_learnable = spliced(quantization.learnable, static=["axis"])
_learnable_backward = spliced(quantization.learnable_backward, static=["axis"])
_observed = spliced(quantization.observe_and_quantize, static=["by_row", "symmetric"])

_NARROW_FLOATS = (*HALVES, torch.float32)


def _are_single(*parameters: Tensor) -> bool:
    return all(is_plain(x) and x.numel() == 1 and not x.is_complex() for x in parameters)


def _fit_channels(x: Tensor, scale: Tensor, zero_point: Tensor, axis: int) -> bool:
    return (
        0 <= axis < x.ndim
        and all(is_plain(part) and part.shape == (x.shape[axis],) for part in (scale, zero_point))
        and scale.dtype == torch.float32
        and zero_point.dtype in (torch.int32, torch.float32, torch.float16)
    )


def _parameters(x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    scale = x.new_full((count,), 0.75, dtype=torch.float32)
    return scale, torch.ones_like(scale, dtype=torch.int32)


fake_quantize = host_op(
    "fake_quantize",
    dtypes=FLOATS,
    example=lambda x: (
        with_gradient(lambda x: torch.fake_quantize_per_tensor_affine(x, 0.75, 1, -4, 7))(x),
        torch.fake_quantize_per_tensor_affine(x, *_parameters(x, 1), -4, 7),
        torch.fake_quantize_per_channel_affine(x[2:], *_parameters(x, 6), 1, -4, 7),
    ),
)


@fake_quantize.wrap(aten.fake_quantize_per_tensor_affine_cachemask.default)
def _per_tensor(
    stock: Kernel, self: Tensor, scale: float, zero_point: int, quant_min: int, quant_max: int
) -> tuple[Tensor, Tensor]:
    if holds_floats(self) and quant_min <= zero_point <= quant_max:
        return _quantized(self, scale, zero_point, quant_min, quant_max, None, True)
    return stock(self, scale, zero_point, quant_min, quant_max)


@fake_quantize.wrap(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default)
def _by_tensors(
    stock: Kernel,
    self: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    fake_quant_enabled: Tensor,
    quant_min: int,
    quant_max: int,
) -> tuple[Tensor, Tensor]:
    is_sound = quant_min <= quant_max and _are_single(scale, zero_point, fake_quant_enabled)
    if holds_floats(self) and is_sound:
        return _quantized(self, scale, zero_point, quant_min, quant_max, None, fake_quant_enabled)
    return stock(self, scale, zero_point, fake_quant_enabled, quant_min, quant_max)


@fake_quantize.wrap(aten.fake_quantize_per_channel_affine_cachemask.default)
def _per_channel(
    stock: Kernel,
    self: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    axis: int,
    quant_min: int,
    quant_max: int,
) -> tuple[Tensor, Tensor]:
    if (
        holds_floats(self)
        and quant_min <= quant_max
        and _fit_channels(self, scale, zero_point, axis)
    ):
        return _quantized(self, scale, zero_point, quant_min, quant_max, axis, True)
    return stock(self, scale, zero_point, axis, quant_min, quant_max)


def _learning(x: Tensor) -> list[Tensor]:
    results: list[Tensor] = []
    for op, count, axis in [
        (aten._fake_quantize_learnable_per_tensor_affine, 1, []),
        (aten._fake_quantize_learnable_per_channel_affine, 2, [0]),
    ]:
        leaves = [
            part.detach().float().requires_grad_() for part in (x[2:], *_parameters(x, count))
        ]
        result = op(*leaves, *axis, -4, 7)
        results += [result.detach(), *torch.autograd.grad(result, leaves, torch.ones_like(result))]
    return results


learnable = host_op("learnable_fake_quantize", dtypes=(torch.float32,), example=_learning)


def _can_learn(x: Tensor, scale: Tensor, zero_point: Tensor, axis: int | None) -> bool:
    if not (holds_floats(x) and scale.dtype == zero_point.dtype == torch.float32):
        return False
    if axis is None:
        return _are_single(scale, zero_point) and scale.ndim > 0 and zero_point.ndim > 0
    return _fit_channels(x, scale, zero_point, axis)


def _split(options: tuple[Any, ...]) -> tuple[int | None, int, int, float]:
    """The axis, which the ops for a whole tensor lack, the range, and the gradients' factor."""
    *axis, quant_min, quant_max, grad_factor = options
    return axis[0] if axis else None, quant_min, quant_max, grad_factor


@learnable.wrap(
    aten._fake_quantize_learnable_per_tensor_affine.default,
    aten._fake_quantize_learnable_per_channel_affine.default,
)
def _learn(stock: Kernel, self: Tensor, scale: Tensor, zero_point: Tensor, *options: Any) -> Tensor:
    axis, low, high, _ = _split(options)
    if _can_learn(self, scale, zero_point, axis) and low <= high:
        return _learnable(self, scale, zero_point, low, high, axis)
    return stock(self, scale, zero_point, *options)


@learnable.wrap(
    aten._fake_quantize_learnable_per_tensor_affine_backward.default,
    aten._fake_quantize_learnable_per_channel_affine_backward.default,
)
def _learn_backward(
    stock: Kernel, grad: Tensor, self: Tensor, scale: Tensor, zero_point: Tensor, *options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    axis, low, high, factor = _split(options)
    is_narrow = self.dtype in _NARROW_FLOATS and not is_refused_half(learnable, self)
    is_sound = is_narrow and low <= 0 <= high and grad.shape == self.shape
    if is_sound and _can_learn(self, scale, zero_point, axis):
        return _learnable_backward(grad, self, scale, zero_point, low, high, axis, factor)
    return stock(grad, self, scale, zero_point, *options)


def _observing(x: Tensor) -> tuple[Tensor, ...]:
    on, state = x.new_ones(1, dtype=torch.int64), (x[3, 1:2] * 1, x[3, :1] * 1, *_parameters(x, 1))
    return torch.fused_moving_avg_obs_fake_quant(x[3], on, on, *state, 0.5, -8, 7, -1), *state


observer = host_op("fake_quantize_observer", dtypes=(torch.float32,), example=_observing)


@observer.wrap(aten._fused_moving_avg_obs_fq_helper_functional.default)
def _observe(stock: Kernel, self: Tensor, *values: Any) -> tuple[Tensor, ...]:
    switches, state = values[:2], values[2:6]
    weight, low, high, axis, by_row, symmetric = values[6:]
    is_narrow = self.dtype in _NARROW_FLOATS and not is_refused_half(observer, self)
    has_axis = (axis == 0 and self.ndim > 1) if by_row else axis < self.ndim
    is_sound = is_plain(self) and is_narrow and has_axis and low < high and _are_single(*switches)
    if is_sound and _is_state(state, len(self) if by_row else None):
        return _observed(self, *switches, *state, weight, low, high, by_row, symmetric)
    return stock(self, *values)


def _is_state(state: tuple[Tensor, ...], rows: int | None) -> bool:
    least, most, scale, zero = state
    dtypes = [part.dtype for part in state]
    if not all(map(is_on_xla, state)) or dtypes != [*[torch.float32] * 3, torch.int32]:
        return False
    if rows is None:
        return _are_single(*state)
    is_new = least.numel() == most.numel() == 0 and is_plain(scale) and is_plain(zero)
    return is_new or all(part.shape == (rows,) for part in state)
