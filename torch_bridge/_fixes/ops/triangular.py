"""Cholesky factors and triangular systems, by torch_xla's kernels for two older ops."""

import torch

from torch_bridge._dispatch.blame import passing_on
from torch_bridge._dispatch.dtypes import WIDE_FLOATS
from torch_bridge._dispatch.fix import Kernel, host_op
from torch_bridge._fixes.arguments import aten
from torch_bridge._graph.plans import spliced
from torch_bridge._graph.splice import is_on_xla, stored_as
from torch_bridge._runtime.dispatcher import with_views
from xla_ops.internal import linalg

_checked = spliced(linalg.checked_cholesky)


def _square(x: torch.Tensor) -> torch.Tensor:
    return x[3, :4].view(2, 2).abs()


def _are_real_matrices(*values: object) -> bool:
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    return all(is_on_xla(x) and x.numel() and _is_full_float(x.dtype) for x in tensors)


def _is_full_float(dtype: torch.dtype) -> bool:
    """Under XLA_USE_BF16 the host is far more exact than these kernels."""
    return not dtype.is_complex and stored_as(dtype).itemsize == dtype.itemsize


cholesky = host_op(
    "cholesky",
    dtypes=WIDE_FLOATS,
    example=lambda x: (
        torch.linalg.cholesky_ex(_square(x), upper=True),
        torch.linalg.cholesky_ex(-_square(x)).info,
        torch.cholesky_inverse(_square(x), upper=True),
    ),
)


@cholesky.compose(aten.linalg_cholesky_ex.default, when=_are_real_matrices)
@with_views
def _linalg_cholesky_ex(
    self: torch.Tensor, upper: bool, check_errors: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    lower = self.mT if upper else self
    factor, info = _checked(lower, aten.cholesky(lower))
    return factor.mT if upper else factor, info


@cholesky.wrap(aten.linalg_cholesky_ex.default)
def _checked_cholesky(
    stock: Kernel, self: torch.Tensor, upper: bool, check_errors: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """The CPU checks a call on singular stand-ins, so it must not be asked to raise for those."""
    factor, info = stock(self, upper, False)
    if check_errors:
        raise_for(info, "linalg.cholesky_ex")
    return factor, info


def raise_for(info: torch.Tensor, name: str) -> None:
    """Read a factorization's `info` back, and raise the CPU's error if it failed."""
    if info.numel() and info.abs().sum().item():  # torch.compile sees this read, but no `cpu()`
        passing_on(aten._linalg_check_errors)(info.cpu(), name, is_matrix=not info.ndim)


@cholesky.compose(aten._cholesky_solve_helper.default, when=_are_real_matrices)
@with_views
def _cholesky_solve(self: torch.Tensor, A: torch.Tensor, upper: bool) -> torch.Tensor:
    lower = A.mT if upper else A
    return _solve(lower.mT, _solve(lower, self, upper=False), upper=True)


@cholesky.compose(aten.cholesky_inverse.default, when=_are_real_matrices)
def _cholesky_inverse(self: torch.Tensor, upper: bool) -> torch.Tensor:
    identity = torch.eye(self.shape[-1], dtype=self.dtype, device=self.device)
    return _cholesky_solve(identity, self, upper)


solve_triangular = host_op(
    "solve_triangular",
    dtypes=WIDE_FLOATS,
    example=lambda x: torch.linalg.solve_triangular(_square(x), x[2:], upper=True),
)


@solve_triangular.compose(aten.linalg_solve_triangular.default, when=_are_real_matrices)
@with_views
def _linalg_solve_triangular(
    self: torch.Tensor, B: torch.Tensor, upper: bool, left: bool, unitriangular: bool
) -> torch.Tensor:
    B = B.to(self.dtype)  # as the CPU does
    if left:
        return _solve(self, B, upper, unitriangular)
    return _solve(self.mT, B.mT, not upper, unitriangular).mT


def _solve(a: torch.Tensor, b: torch.Tensor, upper: bool, unit: bool = False) -> torch.Tensor:
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (x.expand(*batch, *x.shape[-2:]) for x in (a, b))
    return aten.triangular_solve(b, a, upper, False, unit)[0]
