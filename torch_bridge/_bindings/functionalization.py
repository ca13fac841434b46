"""Ops that fail inside functionalization, which every XLA tensor passes through."""

import torch

from torch_bridge._bindings.arguments import aten
from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._graph.scalars import Number
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._graph.transform_internals import in_forward_mode

functionalization = Fix(
    "functionalization",
    "`polygamma_` and `special.zeta` of a number fail; so do `lerp_` and `quantile` under `jvp`",
    dtypes=(torch.float32, torch.float64),
    example=lambda x: torch.func.jvp(lambda x: x.clone().lerp_(-x, x), (x[3],), (x[3],)),
)


@functionalization.intercept(aten.lerp_.Tensor, key="Functionalize")
def _lerp_(
    stock: Kernel, self: torch.Tensor, end: torch.Tensor, weight: torch.Tensor
) -> torch.Tensor:
    """Functionalization's check of the shapes prints a tensor, which forward mode forbids there."""
    if in_forward_mode() and is_on_xla(self):
        return self.copy_(torch.lerp(self, end, weight))
    return stock(self, end, weight)


@functionalization.intercept(aten.polygamma_.default, key="Functionalize")
def _polygamma_(stock: Kernel, self: torch.Tensor, n: int) -> torch.Tensor:
    """The one in-place op that has no functional form on record."""
    return torch.polygamma(n, self, out=self) if is_on_xla(self) else stock(self, n)


@functionalization.compose(aten.special_zeta.self_scalar)
def _zeta_of_number(self: Number, other: torch.Tensor) -> torch.Tensor:
    """torch would put the result where the first operand is, which for a number is the host."""
    return torch.special.zeta(other.new_full((), self, dtype=torch.result_type(1.0, other)), other)
