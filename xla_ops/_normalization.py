"""Layer, group and batch normalisation. Statistics take two passes, in at least float32."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from xla_ops._jit import jitted
from xla_ops._promotion import accumulator, widen
from xla_ops._reductions import mean, var


class Normalized(NamedTuple):
    """A normalised array and its statistics, which are not rounded and keep their axes."""

    output: Array
    mean: Array
    variance: Array
    inverse_std: Array


@jitted
def layer_norm(
    x: ArrayLike,
    normalized_shape: int | Sequence[int],
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: ArrayLike = 1e-5,
) -> Array:
    """`(x - mean) / sqrt(var + eps) * weight + bias` over the trailing `normalized_shape`.

    Args:
        x: The input.
        normalized_shape: The sizes of the last axes, which are normalised together.
        weight: A factor of that shape.
        bias: A term of that shape.
        eps: What is added to the variance.

    Returns:
        An array in the shape of `x`.

    >>> layer_norm(jnp.array([600.0, -600.0], jnp.float16), 2).tolist()
    [1.0, -1.0]
    """
    x = jnp.asarray(x)
    return normalize(x, _axes_of("layer_norm", x, normalized_shape), weight, bias, eps).output


@jitted
def rms_norm(
    x: ArrayLike,
    normalized_shape: int | Sequence[int],
    weight: ArrayLike | None = None,
    eps: ArrayLike | None = None,
) -> Array:
    """`x / sqrt(mean(x**2) + eps) * weight` over the trailing `normalized_shape`.

    Args:
        x: The input.
        normalized_shape: The sizes of the last axes, which are normalised together.
        weight: A factor of that shape.
        eps: By default the resolution of float64 for float64, and otherwise of float32.

    Returns:
        An array with the shape and dtype of `x`.

    >>> rms_norm(jnp.array([600.0, -600.0], jnp.float16), 2).tolist()
    [1.0, -1.0]
    """
    (x,), dtype = widen(x, inexact=True)
    squares = jnp.square(x).mean(_axes_of("rms_norm", x, normalized_shape), keepdims=True)
    x *= lax.rsqrt(squares + jnp.asarray(jnp.finfo(x.dtype).eps if eps is None else eps, x.dtype))
    return (x if weight is None else x * jnp.asarray(weight, x.dtype)).astype(dtype)


def _axes_of(name: str, x: Array, sizes: int | Sequence[int]) -> tuple[int, ...]:
    shape = tuple(sizes) if isinstance(sizes, Sequence) else (sizes,)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(f"{name} needs a shape that ends in {shape}, got {x.shape}")
    return last_axes(x, len(shape))


@jitted
def group_norm(
    x: ArrayLike,
    num_groups: int,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: ArrayLike = 1e-5,
) -> Array:
    """Normalise each group of channels of `x`, shaped `(batch, channels, ...)`.

    One group for each channel gives instance norm.

    Args:
        x: The input.
        num_groups: How many groups the channels form.
        weight: A factor for each channel.
        bias: A term to add for each channel.
        eps: What is added to the variance.

    Returns:
        An array in the shape of `x`.

    >>> group_norm(jnp.array([[600.0, -600.0, 0.0, 0.0]], jnp.float16), 2).tolist()
    [[1.0, -1.0, 0.0, 0.0]]
    """
    x = jnp.asarray(x)
    if x.ndim < 2 or num_groups < 1 or x.shape[1] % num_groups:
        raise ValueError(f"group_norm cannot split axis 1 of {x.shape} into {num_groups} groups")
    return normalize_groups(x, num_groups, weight, bias, eps).output


@jitted
def batch_norm(
    x: ArrayLike,
    running_mean: ArrayLike | None = None,
    running_var: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: ArrayLike = 1e-5,
) -> Array:
    """Normalise each channel of `x`, shaped `(batch, channels, ...)`.

    It uses the running statistics if they are given, and else those of the batch.

    Args:
        x: The input.
        running_mean: A mean for each channel.
        running_var: A variance for each channel.
        weight: A factor for each channel.
        bias: A term to add for each channel.
        eps: What is added to the variance.

    Returns:
        An array in the shape of `x`.

    >>> batch_norm(jnp.array([[600.0], [-600.0]], jnp.float16)).tolist()
    [[1.0], [-1.0]]
    """
    x = jnp.asarray(x)
    if x.ndim < 2:
        raise ValueError(f"batch_norm needs a shape of (batch, channels, ...), got {x.shape}")
    if (running_mean is None) != (running_var is None):
        raise ValueError("batch_norm needs both running_mean and running_var, or neither")
    return normalize_channels(x, running_mean, running_var, weight, bias, eps).output


def normalize(
    x: Array,
    axes: tuple[int, ...],
    weight: ArrayLike | None,
    bias: ArrayLike | None,
    eps: ArrayLike,
    center: Array | None = None,
    variance: Array | None = None,
) -> Normalized:
    (x,), dtype = widen(x, inexact=True)
    if center is None or variance is None:
        center, variance = mean(x, axes, keepdims=True), var(x, axes, correction=0, keepdims=True)
    inverse_std = lax.rsqrt(variance.astype(x.dtype) + jnp.asarray(eps, x.dtype))
    output = (x - center.astype(x.dtype)) * inverse_std
    if weight is not None:
        output *= jnp.asarray(weight, x.dtype)
    if bias is not None:
        output += jnp.asarray(bias, x.dtype)
    return Normalized(output.astype(dtype), center, variance, inverse_std)


def normalize_channels(
    x: Array,
    center: ArrayLike | None,
    variance: ArrayLike | None,
    weight: ArrayLike | None,
    bias: ArrayLike | None,
    eps: ArrayLike,
) -> Normalized:
    center, variance, weight, bias = (per_channel(x, p) for p in (center, variance, weight, bias))
    return normalize(x, batch_axes(x), weight, bias, eps, center, variance)


def normalize_groups(
    x: Array, groups: int, weight: ArrayLike | None, bias: ArrayLike | None, eps: ArrayLike
) -> Normalized:
    split = in_groups(x, groups)
    weight, bias = (per_group(split, parameter) for parameter in (weight, bias))
    normalized = normalize(split, last_axes(split, x.ndim - 1), weight, bias, eps)
    return normalized._replace(output=normalized.output.reshape(x.shape))


def normalize_backward(
    grad: Array,
    x: Array,
    center: Array,
    inverse_std: Array,
    weight: Array | None,
    axes: tuple[int, ...] | None,
    parameter_axes: tuple[int, ...],
) -> tuple[Array, Array, Array]:
    """The gradients of `x`, weight and bias, from saved statistics.

    `axes` is None if the statistics did not come from `x`. Parameters are shared along
    `parameter_axes`.
    """
    wide = accumulator(x.dtype)
    grad, inverse_std = grad.astype(wide), inverse_std.astype(wide)
    standard = (x.astype(wide) - center.astype(wide)) * inverse_std
    inner = grad if weight is None else grad * weight.astype(wide)
    if axes is not None:
        along_x = mean(inner * standard, axes, keepdims=True)
        inner = inner - mean(inner, axes, keepdims=True) - standard * along_x
    grad_x = (inner * inverse_std).astype(x.dtype)
    return grad_x, (grad * standard).sum(parameter_axes), grad.sum(parameter_axes)


def last_axes(x: Array, count: int) -> tuple[int, ...]:
    return tuple(range(x.ndim - count, x.ndim))


def batch_axes(x: Array) -> tuple[int, ...]:
    return (0, *range(2, x.ndim))


def in_groups(x: Array, groups: int) -> Array:
    return x.reshape(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])


def per_channel(x: Array, parameter: ArrayLike | None) -> Array | None:
    return None if parameter is None else jnp.reshape(parameter, x.shape[1:2] + (1,) * (x.ndim - 2))


def per_group(split: Array, parameter: ArrayLike | None) -> Array | None:
    shape = split.shape[1:3] + (1,) * (split.ndim - 3)
    return None if parameter is None else jnp.reshape(parameter, shape)
