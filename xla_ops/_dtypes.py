"""Per-dtype values: finite limits, the identities of max and min, and casts that saturate."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from xla_ops._jit import jitted, naming_static_arguments
from xla_ops._promotion import accumulator, is_complex, is_floating

Scalar = np.floating | np.integer | np.bool_


def has_infinity(dtype: DTypeLike) -> bool:
    """Whether `dtype` can hold an infinity. Integers and most float8 types cannot.

    Args:
        dtype: A bool, integer or float dtype.

    Returns:
        A Python bool.

    >>> has_infinity(jnp.float8_e5m2), has_infinity(jnp.float8_e4m3fn)
    (True, False)
    """
    inexact = jnp.issubdtype(dtype, jnp.inexact)
    return inexact and bool(np.isinf(np.array(np.inf).astype(dtype)))


def finite_max(dtype: DTypeLike) -> Scalar:
    """The largest finite value of `dtype`, as a NumPy scalar of that dtype.

    Args:
        dtype: A bool, integer or float dtype.

    Returns:
        A NumPy scalar of `dtype`.

    >>> float(finite_max(jnp.float16)), int(finite_max(jnp.int64))
    (65504.0, 9223372036854775807)
    """
    return _limits(dtype)[1]


def finite_min(dtype: DTypeLike) -> Scalar:
    """The lowest finite value of `dtype`, as a NumPy scalar of that dtype.

    Args:
        dtype: A bool, integer or float dtype.

    Returns:
        A NumPy scalar of `dtype`.

    >>> float(finite_min(jnp.float8_e4m3fn)), int(finite_min(jnp.uint8))
    (-448.0, 0)
    """
    return _limits(dtype)[0]


def max_identity(dtype: DTypeLike) -> Scalar:
    """The value that a maximum starts from: -inf if `dtype` has it, or else its lowest value.

    Args:
        dtype: A bool, integer or float dtype.

    Returns:
        A NumPy scalar of `dtype`.

    >>> float(max_identity(jnp.bfloat16)), int(max_identity(jnp.int8))
    (-inf, -128)
    """
    lowest = finite_min(dtype)
    return np.dtype(dtype).type(-np.inf) if has_infinity(dtype) else lowest


def min_identity(dtype: DTypeLike) -> Scalar:
    """The value that a minimum starts from: inf if `dtype` has it, or else its largest value.

    Args:
        dtype: A bool, integer or float dtype.

    Returns:
        A NumPy scalar of `dtype`.

    >>> float(min_identity(jnp.float32)), bool(min_identity(bool))
    (inf, True)
    """
    largest = finite_max(dtype)
    return np.dtype(dtype).type(np.inf) if has_infinity(dtype) else largest


@naming_static_arguments
def saturating_cast(x: ArrayLike, dtype: DTypeLike) -> Array:
    """Cast `x` to `dtype`, turning values beyond its range into its finite limits.

    An infinity stays infinite if `dtype` has one, and saturates if not. NaN stays NaN in a float
    and becomes 0 in an integer. Floats are truncated towards zero, and bool means "not zero".

    Args:
        x: The input.
        dtype: The dtype of the result.

    Returns:
        An array in the shape of `x`.

    >>> saturating_cast(jnp.array([1e6, -jnp.inf]), jnp.float16).tolist()
    [65504.0, -inf]
    >>> saturating_cast(jnp.array([300.0, -1.0, jnp.nan]), jnp.uint8).tolist()
    [255, 0, 0]
    """
    target = jnp.result_type(dtype)
    return _saturating_cast(jnp.asarray(clamped_on_host(x, target)), target)


@jitted
def _saturating_cast(x: Array, target: np.dtype) -> Array:
    lowest, largest = _limits(target)
    if is_complex(x.dtype):
        raise TypeError(f"saturating_cast takes real input, got {x.dtype}; cast each part")
    if x.dtype == target or jnp.bool_ in (x.dtype, target):
        return x.astype(target)
    if is_floating(target):
        source = accumulator(x.dtype) if is_floating(x.dtype) else np.dtype(np.float32)
        wide = x.astype(jnp.promote_types(source, accumulator(target)))
        if wide.dtype == target:
            return wide
        low, high = lowest.item(), largest.item()
        clamped = jnp.where(wide > high, high, jnp.where(wide < low, low, wide))
        keep = jnp.isinf(wide) & has_infinity(target)
        return jnp.where(keep, wide, clamped).astype(target)
    if is_floating(x.dtype):
        # `largest + 1` is a power of two, so unlike `largest` it is exact as a float. Selecting
        # before the conversion matters because a TPU's float -> int64 does not saturate.
        wide = x.astype(accumulator(x.dtype))
        above, below = wide >= float(largest.item() + 1), wide <= float(lowest.item())
        inside = jnp.where(above | below | jnp.isnan(wide), 0, wide).astype(target)
        return jnp.where(above, largest, jnp.where(below, lowest, inside))
    low = max(lowest.item(), finite_min(x.dtype).item())
    high = min(largest.item(), finite_max(x.dtype).item())
    return lax.clamp(x.dtype.type(low), x, x.dtype.type(high)).astype(target)


def device_finite_max(dtype: DTypeLike) -> Array:
    """`finite_max` as the device holds it: a TPU's float64 has the range of float32."""
    if np.dtype(dtype) != np.float64:
        return jnp.asarray(finite_max(dtype))
    return lax.platform_dependent(
        tpu=lambda: np.float64(finite_max(np.float32).item()), default=lambda: finite_max(dtype)
    )


def _limits(dtype: DTypeLike) -> tuple[Scalar, Scalar]:
    dtype = np.dtype(dtype)
    if dtype == np.bool_:
        return np.False_, np.True_
    if not (is_floating(dtype) or jnp.issubdtype(dtype, jnp.integer)):
        raise TypeError(f"{dtype} has no limits; expected a bool, integer or real floating dtype")
    info = jnp.finfo(dtype) if is_floating(dtype) else jnp.iinfo(dtype)
    return dtype.type(info.min), dtype.type(info.max)


def clamped_on_host(x: ArrayLike, target: np.dtype) -> ArrayLike:
    """Without x64, JAX narrows 64-bit host values on the way in, which would overflow them."""
    if isinstance(x, Array) or target == np.bool_:
        return x
    low, high = (limit.item() for limit in _limits(target))
    if isinstance(x, int):
        return target.type(min(max(x, low), high))
    host = np.asarray(x)
    if host.dtype == jnp.result_type(host) or is_complex(host.dtype):
        return host
    if is_floating(target):
        return np.where(np.isinf(host), host, np.clip(host, low, high)).astype(accumulator(target))
    low = max(low, finite_min(host.dtype).item())
    return np.clip(np.nan_to_num(host), low, high).astype(target)
