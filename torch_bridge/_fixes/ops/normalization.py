"""Layer, group, batch and instance normalisation."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from jax import Array, lax

from torch_bridge._dispatch.dtypes import FLOATS
from torch_bridge._dispatch.examples import with_gradient
from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._dispatch.kernels import torch_autograd
from torch_bridge._fixes.arguments import Sizes, aten
from torch_bridge._graph.splice import is_on_xla
from xla_ops.internal import accumulator
from xla_ops.internal import normalization as norms

_FAULT = "squares float16 in float16"
_ROUNDING_FAULT = f"{_FAULT}; rounds to 16 bits before the weight applies"
Parameter = Array | None
Mask = tuple[bool, bool, bool]


def _parameter_dtype(x: Array, *parameters: Parameter) -> np.dtype:
    """Statistics are saved in the dtype of the parameters, which may be wider than the input."""
    return next((p.dtype for p in parameters if p is not None), x.dtype)


def _wanted(
    gradients: tuple[Array, Array, Array], x: Array, dtype: np.dtype, shape: Sizes, mask: Mask
) -> tuple[Parameter, ...]:
    shaped = (
        gradients[0].reshape(x.shape),
        *(g.astype(dtype).reshape(shape) for g in gradients[1:]),
    )
    return tuple(g if wanted else None for g, wanted in zip(shaped, mask, strict=True))


def _cancelling(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A weight, and a bias that nearly cancels its product with the last row, normalised."""
    return x.new_full([6], 32), x.new_tensor([-14, 29, 7, -36, 50, -36])


layer_norm = Fix(
    "layer_norm",
    _ROUNDING_FAULT,
    dtypes=FLOATS,
    example=lambda x: (
        with_gradient(lambda x: F.layer_norm(x[2:], [6]))(x),
        F.layer_norm(x[3:], [6], *_cancelling(x)),
    ),
)
layer_norm.wrap(aten.native_layer_norm.default, key="AutogradXLA")(torch_autograd)


@layer_norm.lower(aten.native_layer_norm.default)
def _layer_norm(
    input: Array, normalized_shape: Sizes, weight: Parameter, bias: Parameter, eps: Array
) -> tuple[Array, Array, Array]:
    within = norms.last_axes(input, len(normalized_shape))
    output, mean, _, rstd = norms.normalize(input, within, weight, bias, eps)
    dtype = _parameter_dtype(input, weight, bias)
    return output, mean.astype(dtype), rstd.astype(dtype)


@layer_norm.lower(aten.native_layer_norm_backward.default)
def _layer_norm_backward(
    grad_out: Array,
    input: Array,
    normalized_shape: Sizes,
    mean: Array,
    rstd: Array,
    weight: Parameter,
    bias: Parameter,
    output_mask: Mask,
) -> tuple[Parameter, ...]:
    within = norms.last_axes(input, len(normalized_shape))
    leading = tuple(range(input.ndim - len(normalized_shape)))
    gradients = norms.normalize_backward(grad_out, input, mean, rstd, weight, within, leading)
    dtype = _parameter_dtype(input, weight, bias)
    return _wanted(gradients, input, dtype, normalized_shape, output_mask)


group_norm = Fix(
    "group_norm",
    _ROUNDING_FAULT,
    dtypes=FLOATS,
    example=lambda x: (
        with_gradient(lambda x: F.group_norm(x[2:], 2))(x),
        F.group_norm(x[3:], 1, *_cancelling(x)),
    ),
)
group_norm.wrap(aten.native_group_norm.default, key="AutogradXLA")(torch_autograd)


@group_norm.lower(aten.native_group_norm.default)
def _group_norm(
    input: Array,
    weight: Parameter,
    bias: Parameter,
    N: int,
    _C: int,
    _HxW: int,
    group: int,
    eps: Array,
) -> tuple[Array, ...]:
    output, mean, _, rstd = norms.normalize_groups(input, group, weight, bias, eps)
    dtype = _parameter_dtype(input, weight, bias)
    return output, *(s.astype(dtype).reshape(N, group) for s in (mean, rstd))


@group_norm.lower(aten.native_group_norm_backward.default)
def _group_norm_backward(
    grad_out: Array,
    input: Array,
    mean: Array,
    rstd: Array,
    weight: Parameter,
    _N: int,
    C: int,
    _HxW: int,
    group: int,
    output_mask: Mask,
) -> tuple[Parameter, ...]:
    grad, split = (norms.in_groups(v, group) for v in (grad_out, input))
    within = norms.last_axes(split, input.ndim - 1)
    mean, rstd = (jnp.expand_dims(s, within) for s in (mean, rstd))
    scale = norms.per_group(split, weight)
    gradients = norms.normalize_backward(grad, split, mean, rstd, scale, within, (0, *within[1:]))
    return _wanted(gradients, input, _parameter_dtype(input, weight), (C,), output_mask)


batch_norm = Fix(
    "batch_norm",
    f"{_FAULT}, and so does `instance_norm`; its gradient fails in evaluation mode",
    dtypes=FLOATS,
    example=with_gradient(lambda x: F.batch_norm(x[2:].T, None, None, training=True)),
)


_WITH_STATISTICS = aten.native_batch_norm.default, aten._native_batch_norm_legit.default


@batch_norm.lower(*_WITH_STATISTICS, static=["eps"])
def _normalize_batch(
    x: Array,
    /,
    weight: Parameter,
    bias: Parameter,
    running_mean: Parameter,
    running_var: Parameter,
    training: bool,
    momentum: Array,
    eps: float,
) -> tuple[tuple[Array, ...], tuple[Parameter, ...]]:
    """aten's three results, and the new running statistics."""
    dtype = _parameter_dtype(x, weight, bias, running_mean, running_var)
    if not training:
        output = norms.normalize_channels(x, running_mean, running_var, weight, bias, eps).output
        return (output, jnp.zeros(0, dtype), jnp.zeros(0, dtype)), (None, None)
    output, mean, variance, rstd = norms.normalize_channels(x, None, None, weight, bias, eps)
    count = math.prod(x.shape[axis] for axis in norms.batch_axes(x))
    latest = (mean.ravel(), variance.ravel() * count / (count - 1))
    updated = tuple(
        None
        if old is None
        else (momentum * new + (1 - momentum) * old.astype(new.dtype)).astype(old.dtype)
        for old, new in zip((running_mean, running_var), latest, strict=True)
    )
    return (output, mean.ravel().astype(dtype), rstd.ravel().astype(dtype)), updated


@batch_norm.wrap(*_WITH_STATISTICS)
def _batch_norm(stock: Kernel, *values: Any) -> tuple[torch.Tensor, ...]:
    results = stock(*values)
    if isinstance(results[0], torch.Tensor):  # from torch_xla's kernel, which has written them
        return results
    for running, new in zip(values[3:5], results[1], strict=True):
        if new is not None:
            _write(running, new)
    return results[0]


def _write(running: torch.Tensor, new: torch.Tensor) -> None:
    if is_on_xla(running):
        aten._copy_from.default(new, running)  # `copy_` would come back through Python
    else:
        running.copy_(new)


@batch_norm.lower(aten._native_batch_norm_legit.no_stats, static=["eps"])
def _batch_norm_without_statistics(
    input: Array, weight: Parameter, bias: Parameter, training: bool, momentum: Array, eps: float
) -> tuple[Array, ...]:
    return _normalize_batch(input, weight, bias, None, None, training, momentum, eps)[0]


@batch_norm.lower(aten.native_batch_norm_backward.default, static=["eps"])
def _batch_norm_backward(
    grad_out: Array,
    input: Array,
    weight: Parameter,
    running_mean: Array,
    running_var: Array,
    save_mean: Array,
    save_invstd: Array,
    train: bool,
    eps: float,
    output_mask: Mask,
) -> tuple[Parameter, ...]:
    if not train:
        save_mean, save_invstd = (
            running_mean,
            lax.rsqrt(running_var.astype(accumulator(input.dtype)) + eps),
        )
    shared = norms.batch_axes(input)
    mean, rstd = (jnp.expand_dims(s, shared) for s in (save_mean, save_invstd))
    scale, within = norms.per_channel(input, weight), shared if train else None
    gradients = norms.normalize_backward(grad_out, input, mean, rstd, scale, within, shared)
    return _wanted(gradients, input, _parameter_dtype(input, weight), input.shape[1:2], output_mask)
