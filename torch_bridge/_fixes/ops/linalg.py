"""Matrix decompositions."""

from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from torch_bridge._dispatch.dtypes import WIDE_FLOATS
from torch_bridge._dispatch.examples import with_gradient
from torch_bridge._dispatch.fix import Fix, Kernel, host_op
from torch_bridge._fixes.arguments import aten
from torch_bridge._fixes.ops.triangular import raise_for
from torch_bridge._graph.host import on_host
from torch_bridge._graph.plans import spliced
from torch_bridge._graph.splice import Operand, Splice
from torch_bridge._runtime import xla
from xla_ops.internal import linalg, spectra

_first_zero_pivot = spliced(linalg.first_zero_pivot)
_rescaled = spliced(spectra.rescaled)
_scaled_back = spliced(spectra.scaled_back)
_jacobi_svd = spliced(spectra.svd, static=["full_matrices", "compute_uv"])
_jacobi_eigh = spliced(spectra.eigh, static=["is_lower"])

svd = Fix(
    "svd",
    "mixes up the matrices of a batch, and so does the nuclear norm; wrong for a small or huge "
    "matrix; float64 is no more exact than float32; fails on complex",
    dtypes=WIDE_FLOATS,
    example=lambda x: torch.linalg.matrix_norm(x[2:].view(3, 2, 2).clamp(-9, 9), "nuc"),
)


@svd.compose(aten._linalg_svd.default)
def _linalg_svd(
    stock: Kernel, A: torch.Tensor, full_matrices: bool, compute_uv: bool, driver: str | None
) -> tuple[torch.Tensor, ...]:
    if A.is_complex() or not A.numel():
        return on_host("_linalg_svd", A, full_matrices, compute_uv)
    if A.dtype == torch.float64:
        return _jacobi_svd(A, full_matrices, compute_uv)
    with xla.lazily():
        A, scale = _rescaled(A)
        u, values, vh = stock(A, full_matrices, compute_uv, driver)
        # torch_xla computes all the values, but records one matrix's shape. A call restates it.
        actual = Operand.of_tensor(values)._replace(shape=(*A.shape[:-2], min(A.shape[-2:])))
        if A.ndim > 2:
            (values,) = Splice("singular_values", jnp.asarray, [actual]).call([values])
    if compute_uv and A.ndim > 2:  # it transposes the first two dimensions, not the last two
        vh = torch.transpose_copy(torch.transpose_copy(vh, 0, 1), -2, -1)
    return u, _scaled_back(values, scale), vh


eigh = Fix(
    "eigh",
    "wrong for a small or huge matrix; float64 is no more exact than float32",
    dtypes=WIDE_FLOATS,
    example=lambda x: torch.linalg.eigh(x[2, 2:].view(2, 2) * 2.0**-100).eigenvalues * 2.0**100,
)


def _has_vectors(A: torch.Tensor, compute_v: bool) -> bool:
    """torch_xla leaves the values alone to the host."""
    return compute_v and A.numel() > 0


@eigh.compose(aten._linalg_eigh.default, when=_has_vectors)
def _linalg_eigh(
    stock: Kernel, A: torch.Tensor, UPLO: str, compute_v: bool
) -> tuple[torch.Tensor, ...]:
    is_lower = UPLO.upper() == "L"
    if A.dtype in (torch.float64, torch.complex128):
        return _jacobi_eigh(A, is_lower)
    # The other triangle may hold anything.
    A, scale = _rescaled(A.tril() if is_lower else A.triu())
    values, vectors = stock(A, UPLO.upper(), compute_v)
    return _scaled_back(values, scale), vectors


slogdet = Fix(
    "slogdet",
    "its gradient fails, and so does that of `logdet`",
    dtypes=WIDE_FLOATS,
    example=lambda x: aten._linalg_slogdet(x[3, :4].view(2, 2)),
)


slogdet.lower(aten._linalg_slogdet.default)(linalg.slogdet)


@slogdet.wrap(
    aten._linalg_slogdet.default,
    aten._linalg_det.default,
    aten._linalg_solve_ex.default,
    key="AutogradXLA",
)
def _of_contiguous(stock: Kernel, A: torch.Tensor, *others: Any) -> Any:
    """The derivatives tell from strides which factors they get. Only torch.compile has strides."""
    return stock(A.contiguous(), *others)


def _square(x: torch.Tensor) -> torch.Tensor:
    return x[3, :4].view(2, 2).flip(0)


def _is_wide_and_real(matrices: torch.Tensor, /) -> bool:
    return matrices.dtype in WIDE_FLOATS


det = host_op("det", dtypes=WIDE_FLOATS, needs=("lu_solve",), example=lambda x: _square(x).det())
lu_solve = host_op(
    "lu_solve",
    dtypes=WIDE_FLOATS,
    example=lambda x: torch.linalg.lu_solve(_square(x).flip(0), x.new_full([2], 2).int(), x[2:]),
)
solve = host_op(
    "solve",
    dtypes=WIDE_FLOATS,
    needs=("lu_solve",),
    example=with_gradient(lambda x: torch.linalg.solve(_square(x), x[3].view(2, 3))),
)

det.lower(aten._linalg_det.default, when=_is_wide_and_real)(linalg.det)
lu_solve.lower(aten.linalg_lu_solve.default, when=_is_wide_and_real)(linalg.lu_solve)


def _are_wide_and_real(A: torch.Tensor, B: torch.Tensor) -> bool:
    return _is_wide_and_real(A) and B.dtype == A.dtype


@solve.lower(aten._linalg_solve_ex.default, when=_are_wide_and_real)
def _linalg_solve_ex(A: Array, B: Array, left: bool, check_errors: bool) -> tuple[Array, ...]:
    return linalg.solve(A, B, left)


@solve.wrap(aten._linalg_solve_ex.default)
def _checked_solve(
    stock: Kernel, A: torch.Tensor, B: torch.Tensor, left: bool, check_errors: bool
) -> tuple[torch.Tensor, ...]:
    """The CPU checks a call on singular stand-ins, so it must not be asked to raise for those."""
    results = stock(A, B, left, False)
    if check_errors:
        raise_for(results[-1], "torch.linalg.solve_ex")
    return results


@solve.wrap(aten._linalg_check_errors.default)
def _check_errors(info: torch.Tensor, api_name: str, is_matrix: bool) -> None:
    """torch asks `info.any()`, which the CPU plugin cannot compile for a sharded batch."""
    raise_for(info, api_name)


inv = Fix(
    "inv",
    "`inv_ex` reports no singular matrix, in an `info` of the wrong shape; wrong for complex",
    dtypes=WIDE_FLOATS,
    example=lambda x: torch.linalg.inv_ex(x[3, :4].view(2, 2).tril(-1)).info,
)


@inv.compose(aten.linalg_inv_ex.default)
def _linalg_inv_ex(stock: Kernel, A: torch.Tensor, check_errors: bool) -> tuple[torch.Tensor, ...]:
    if check_errors:  # torch_xla leaves this to the host
        return stock(A, check_errors)
    if A.is_complex():
        return on_host("linalg_inv_ex", A)
    inverse = stock(A, check_errors)[0] if A.numel() else A.clone()
    return inverse, _first_zero_pivot(A, inverse)
