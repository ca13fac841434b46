"""Maxima and minima."""

from collections.abc import Callable
from typing import Any

import torch
from jax import Array

import xla_ops
from torch_bridge._bindings.arguments import axes
from torch_bridge._bindings.promotion import promoted
from torch_bridge._edges import with_gradient
from torch_bridge._registry import NUMBERS, REALS, Fix


def _bind(side: str, finite_start: str) -> None:
    """Bind the six ops of one side, "max" or "min"."""
    extreme: Callable[..., Array] = getattr(xla_ops, f"a{side}")
    index_of: Callable[..., Array] = getattr(xla_ops, f"arg{side}")
    with_indices: Callable[..., Any] = getattr(xla_ops, f"{side}_with_indices")
    sign = 1 if side == "max" else -1

    def mirrored(x: torch.Tensor) -> torch.Tensor:
        return x * sign if x.is_floating_point() else x

    def method(name: str, *args: Any) -> Callable[[torch.Tensor], Any]:
        return lambda x: getattr(mirrored(x), name)(*args)

    def pairwise(name: str) -> Callable[[torch.Tensor], Any]:
        return lambda x: (method(name, x.flip(0))(x), method(name, x[3, 0].double())(x))

    Fix(
        f"a{side}",
        f"starts from `{finite_start}`; does not reduce without `dim`",
        REALS,
        lambda x: (with_gradient(method(f"a{side}", 1))(x), method(f"a{side}")(x[1:])),
    ).lower()(lambda x, dim, keepdim: extreme(x, axes(dim), keepdims=keepdim))

    Fix(f"arg{side}", "passes over NaN", NUMBERS, method(f"arg{side}", 1)).lower()(
        lambda x, dim, keepdim: index_of(x, dim, keepdims=keepdim)
    )

    fix = Fix(
        side,
        f"starts from `{finite_start}`; its index passes over NaN",
        REALS,
        lambda x: (method(side)(x[1]), method(side, 1)(x)),
    )
    fix.lower()(extreme)
    fix.lower(f"{side}.dim")(lambda x, dim, keepdim: with_indices(x, dim, keepdims=keepdim))

    for name, fault in [
        (f"{side}imum", "drops NaN on the CPU plugin; promotes 0-d tensors wrongly"),
        (f"f{side}", "runs on the host"),
    ]:
        Fix(name, fault, REALS, pairwise(name)).lower()(promoted(getattr(xla_ops, name)))


_bind("max", "finfo.min")
_bind("min", "finfo.max")


@Fix("aminmax", "runs on the host", REALS, lambda x: x.aminmax(dim=1)).lower()
def _aminmax(x: Array, dim: int | None, keepdim: bool) -> tuple[Array, Array]:
    return xla_ops.amin(x, dim, keepdims=keepdim), xla_ops.amax(x, dim, keepdims=keepdim)


clamp = Fix(
    "clamp",
    "a missing bound is the finite limit, not infinity; promotes and broadcasts bounds wrongly",
    NUMBERS,
    lambda x: (x.clamp(max=1), x.clamp(min=0.5), x[0].clamp_min(x)),
)
_clamp = promoted(xla_ops.clamp)
clamp.lower("clamp", "clamp.Tensor", "clamp_min", "clamp_min.Tensor")(_clamp)
clamp.lower("clamp_max", "clamp_max.Tensor")(lambda x, bound: _clamp(x, None, bound))
