"""Ops that torch builds from others, in ways that functionalization cannot follow."""

import torch

from torch_bridge._bindings.arguments import aten, is_complex
from torch_bridge._dispatch.dtypes import COMPLEX
from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._graph.scalars import Number
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._graph.torch_internals import with_views

composites = Fix(
    "composites",
    "complex `allclose`, `polygamma_`, and `special.zeta` of a number and a tensor fail",
    dtypes=COMPLEX,
    example=lambda x: (torch.allclose(x[2], x[2] + 1e-9), torch.allclose(x[2], x[3])),
)


@composites.compose(aten.allclose.default, when=is_complex)
def _allclose(
    self: torch.Tensor, other: torch.Tensor, rtol: float, atol: float, equal_nan: bool
) -> bool:
    return bool(with_views(torch.isclose)(self, other, rtol, atol, equal_nan).all())


@composites.intercept(aten.polygamma_.default, key="Functionalize")
def _polygamma_(stock: Kernel, self: torch.Tensor, n: int) -> torch.Tensor:
    """The one in-place op that has no functional form on record."""
    return torch.polygamma(n, self, out=self) if is_on_xla(self) else stock(self, n)


@composites.compose(aten.special_zeta.self_scalar)
def _zeta_of_number(self: Number, other: torch.Tensor) -> torch.Tensor:
    """torch would put the result where the first operand is, which for a number is the host."""
    return torch.special.zeta(other.new_full((), self, dtype=torch.result_type(self, other)), other)
