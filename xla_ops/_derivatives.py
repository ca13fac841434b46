"""Giving a value that was computed one way the derivative of another."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from xla_ops._promotion import is_exact


def with_derivative_of(stand_in: Array, value: Array) -> Array:
    """`value`, differentiated as `stand_in`. Under `jit`, `stand_in` is otherwise dead code."""
    return value if is_exact(value.dtype) else _pass_tangent(stand_in, lax.stop_gradient(value))


def taken_from(x: Array, indices: Array, axis: int, values: Array) -> Array:
    """`values`, which are `x` at `indices`, found without the gather that a TPU does slowly."""
    return with_derivative_of(jnp.take_along_axis(x, indices, axis), values)


@jax.custom_jvp
def _pass_tangent(stand_in: Array, value: Array) -> Array:
    return value


@_pass_tangent.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return _pass_tangent(*primals), tangents[0]
