"""Maxima and minima."""

from collections.abc import Callable

import jax.numpy as jnp
import torch
from jax import Array

import xla_ops
from torch_bridge._dispatch.dtypes import NUMBERS
from torch_bridge._dispatch.examples import with_gradient
from torch_bridge._dispatch.fix import Fix
from torch_bridge._dispatch.promotion import promoted
from torch_bridge._fixes.arguments import Dims, aten, axes

_PAIRWISE_FAULT = "drops NaN on the CPU plugin; promotes 0-d tensors wrongly"


def _mirrored(x: torch.Tensor) -> torch.Tensor:
    """The edge values of a maximum, as those of a minimum."""
    return x * -1 if x.is_floating_point() else x


def _pairwise(op: Callable[..., torch.Tensor], x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return op(x, x.flip(0)), op(x, x[3, 0].double())


amax = Fix(
    "amax",
    "starts from `finfo.min`; does not reduce without `dim`",
    needs=("mul", "div"),  # for its gradient
    example=lambda x: (with_gradient(lambda x: x.amax(1))(x), x[1:].amax()),
)


@amax.lower(aten.amax.default)
def _amax(self: Array, dim: Dims, keepdim: bool) -> Array:
    return xla_ops.amax(self, axes(dim), keepdims=keepdim)


argmax = Fix("argmax", "passes over NaN", dtypes=NUMBERS, example=lambda x: x.argmax(1))


@argmax.lower(aten.argmax.default)
def _argmax(self: Array, dim: int | None, keepdim: bool) -> Array:
    return xla_ops.argmax(self, dim, keepdims=keepdim)


max_ = Fix(
    "max",
    "starts from `finfo.min`; its index passes over NaN",
    example=lambda x: (x[1].max(), x.max(1)),
)


@max_.lower(aten.max.default)
def _max(self: Array) -> Array:
    return xla_ops.amax(self)


@max_.lower(aten.max.dim)
def _max_dim(self: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
    return xla_ops.max_with_indices(self, dim, keepdims=keepdim)


maximum = Fix("maximum", _PAIRWISE_FAULT, example=lambda x: _pairwise(torch.maximum, x))


@maximum.lower(aten.maximum.default)
@promoted
def _maximum(self: Array, other: Array) -> Array:
    return xla_ops.maximum(self, other)


fmax = Fix("fmax", on_host=True, example=lambda x: _pairwise(torch.fmax, x))


@fmax.lower(aten.fmax.default)
@promoted
def _fmax(self: Array, other: Array) -> Array:
    return xla_ops.fmax(self, other)


amin = Fix(
    "amin",
    "starts from `finfo.max`; does not reduce without `dim`",
    needs=("mul", "div"),
    example=lambda x: (with_gradient(lambda x: _mirrored(x).amin(1))(x), _mirrored(x)[1:].amin()),
)


@amin.lower(aten.amin.default)
def _amin(self: Array, dim: Dims, keepdim: bool) -> Array:
    return xla_ops.amin(self, axes(dim), keepdims=keepdim)


argmin = Fix("argmin", "passes over NaN", dtypes=NUMBERS, example=lambda x: _mirrored(x).argmin(1))


@argmin.lower(aten.argmin.default)
def _argmin(self: Array, dim: int | None, keepdim: bool) -> Array:
    return xla_ops.argmin(self, dim, keepdims=keepdim)


min_ = Fix(
    "min",
    "starts from `finfo.max`; its index passes over NaN",
    example=lambda x: (_mirrored(x)[1].min(), _mirrored(x).min(1)),
)


@min_.lower(aten.min.default)
def _min(self: Array) -> Array:
    return xla_ops.amin(self)


@min_.lower(aten.min.dim)
def _min_dim(self: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
    return xla_ops.min_with_indices(self, dim, keepdims=keepdim)


minimum = Fix("minimum", _PAIRWISE_FAULT, example=lambda x: _pairwise(torch.minimum, _mirrored(x)))


@minimum.lower(aten.minimum.default)
@promoted
def _minimum(self: Array, other: Array) -> Array:
    return xla_ops.minimum(self, other)


fmin = Fix("fmin", on_host=True, example=lambda x: _pairwise(torch.fmin, _mirrored(x)))


@fmin.lower(aten.fmin.default)
@promoted
def _fmin(self: Array, other: Array) -> Array:
    return xla_ops.fmin(self, other)


aminmax = Fix("aminmax", on_host=True, example=lambda x: x.aminmax(dim=1))


@aminmax.lower(aten.aminmax.default)
def _aminmax(self: Array, dim: int | None, keepdim: bool) -> tuple[Array, Array]:
    return xla_ops.amin(self, dim, keepdims=keepdim), xla_ops.amax(self, dim, keepdims=keepdim)


clamp = Fix(
    "clamp",
    "a missing bound is the finite limit, not infinity; promotes and broadcasts bounds wrongly",
    dtypes=NUMBERS,
    example=lambda x: (x.clamp(max=1), x.clamp(min=0.5), x[0].clamp_min(x)),
)


@clamp.lower(aten.clamp.Tensor, aten.clamp_min.default, aten.clamp_min.Tensor)
@promoted
def _clamp(self: Array, min: Array | None, max: Array | None = None) -> Array:
    return xla_ops.clamp(self, min, max)


@clamp.lower(aten.clamp.default)
def _clamp_to_numbers(self: Array, min: Array | None, max: Array | None) -> Array:
    clamped = _clamp(self, min, max)
    bound, *other = (bound for bound in (min, max) if bound is not None)
    # Here alone, the CPU passes over a single bound that is NaN.
    return clamped if other else jnp.where(jnp.isnan(bound), self.astype(clamped.dtype), clamped)


@clamp.lower(aten.clamp_max.default, aten.clamp_max.Tensor)
def _clamp_max(self: Array, max: Array) -> Array:
    return _clamp(self, None, max)
