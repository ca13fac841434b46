"""Layer, group, batch and instance normalisation."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from jax import Array, lax

from torch_bridge._bindings.arguments import Sizes
from torch_bridge._edges import with_gradient
from torch_bridge._kernel import Kernel, spliced
from torch_bridge._registry import FLOATS, Fix
from xla_ops import _normalization as norms

_FAULT = "squares float16 in float16"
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


layer_norm = Fix("layer_norm", _FAULT, FLOATS, with_gradient(lambda x: F.layer_norm(x[2:], [6])))
layer_norm.use_torch_autograd("native_layer_norm")


@layer_norm.lower("native_layer_norm")
def _layer_norm(
    x: Array, shape: Sizes, weight: Parameter, bias: Parameter, eps: Array
) -> tuple[Array, Array, Array]:
    output, mean, _, inverse_std = norms.normalize(
        x, norms.last_axes(x, len(shape)), weight, bias, eps
    )
    dtype = _parameter_dtype(x, weight, bias)
    return output, mean.astype(dtype), inverse_std.astype(dtype)


@layer_norm.lower("native_layer_norm_backward")
def _layer_norm_backward(
    grad: Array,
    x: Array,
    shape: Sizes,
    mean: Array,
    inverse_std: Array,
    weight: Parameter,
    bias: Parameter,
    mask: Mask,
) -> tuple[Parameter, ...]:
    axes, leading = norms.last_axes(x, len(shape)), tuple(range(x.ndim - len(shape)))
    gradients = norms.normalize_backward(grad, x, mean, inverse_std, weight, axes, leading)
    return _wanted(gradients, x, _parameter_dtype(x, weight, bias), shape, mask)


group_norm = Fix("group_norm", _FAULT, FLOATS, with_gradient(lambda x: F.group_norm(x[2:], 2)))
group_norm.use_torch_autograd("native_group_norm")


@group_norm.lower("native_group_norm")
def _group_norm(
    x: Array,
    weight: Parameter,
    bias: Parameter,
    batch: int,
    _channels: int,
    _area: int,
    groups: int,
    eps: Array,
) -> tuple[Array, ...]:
    output, mean, _, inverse_std = norms.normalize_groups(x, groups, weight, bias, eps)
    dtype = _parameter_dtype(x, weight, bias)
    return output, *(s.astype(dtype).reshape(batch, groups) for s in (mean, inverse_std))


@group_norm.lower("native_group_norm_backward")
def _group_norm_backward(
    grad: Array,
    x: Array,
    mean: Array,
    inverse_std: Array,
    weight: Parameter,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    mask: Mask,
) -> tuple[Parameter, ...]:
    grad, split = (norms.in_groups(v, groups) for v in (grad, x))
    within = norms.last_axes(split, x.ndim - 1)
    mean, inverse_std = (jnp.expand_dims(s, within) for s in (mean, inverse_std))
    scale = norms.per_group(split, weight)
    gradients = norms.normalize_backward(
        grad, split, mean, inverse_std, scale, within, (0, *within[1:])
    )
    return _wanted(gradients, x, _parameter_dtype(x, weight), (channels,), mask)


batch_norm = Fix(
    "batch_norm",
    f"{_FAULT}, and so does `instance_norm`; its gradient fails in evaluation mode",
    FLOATS,
    with_gradient(lambda x: F.batch_norm(x[2:].T, None, None, training=True)),
)


def _normalize_batch(
    x: Array,
    weight: Parameter,
    bias: Parameter,
    running_mean: Parameter,
    running_var: Parameter,
    training: bool,
    momentum: Array,
    eps: Array,
) -> tuple[tuple[Array, ...], tuple[Parameter, ...]]:
    """aten's three results, and the new running statistics."""
    dtype = _parameter_dtype(x, weight, bias, running_mean, running_var)
    if not training:
        output = norms.normalize_channels(x, running_mean, running_var, weight, bias, eps).output
        return (output, jnp.zeros(0, dtype), jnp.zeros(0, dtype)), (None, None)
    output, mean, variance, inverse_std = norms.normalize_channels(x, None, None, weight, bias, eps)
    count = math.prod(x.shape[axis] for axis in norms.batch_axes(x))
    latest = (mean.ravel(), variance.ravel() * count / (count - 1))
    updated = tuple(
        None
        if old is None
        else (momentum * new + (1 - momentum) * old.astype(new.dtype)).astype(old.dtype)
        for old, new in zip((running_mean, running_var), latest, strict=True)
    )
    return (output, mean.ravel().astype(dtype), inverse_std.ravel().astype(dtype)), updated


_spliced_normalize_batch = spliced(_normalize_batch, static=[5])


@batch_norm.compose("native_batch_norm", "_native_batch_norm_legit")
def _batch_norm(stock: Kernel, *values: Any) -> tuple[torch.Tensor, ...]:
    results, updated = _spliced_normalize_batch(*values)
    for running, new in zip(values[3:5], updated, strict=True):
        if new is not None:
            running.copy_(new)
    return results


batch_norm.lower("_native_batch_norm_legit.no_stats")(
    lambda x, weight, bias, *options: _normalize_batch(x, weight, bias, None, None, *options)[0]
)


@batch_norm.lower("native_batch_norm_backward")
def _batch_norm_backward(
    grad: Array,
    x: Array,
    weight: Parameter,
    running_mean: Array,
    running_var: Array,
    mean: Array,
    inverse_std: Array,
    training: bool,
    eps: Array,
    mask: Mask,
) -> tuple[Parameter, ...]:
    if not training:
        mean, inverse_std = running_mean, lax.rsqrt(running_var.astype(eps.dtype) + eps)
    shared = norms.batch_axes(x)
    mean, inverse_std = (jnp.expand_dims(s, shared) for s in (mean, inverse_std))
    scale, axes = norms.per_channel(x, weight), shared if training else None
    gradients = norms.normalize_backward(grad, x, mean, inverse_std, scale, axes, shared)
    return _wanted(gradients, x, _parameter_dtype(x, weight), x.shape[1:2], mask)
