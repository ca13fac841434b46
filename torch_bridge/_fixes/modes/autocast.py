"""The casts that the CPU's autocast makes and torch_xla's leaves out."""

from typing import Any

import torch
import torch.nn.functional as F

from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime.dispatcher import OpOverload, dispatch_key, key_named

aten = torch.ops.aten
_KEY = "AutocastXLA"

IN_LOWER_PRECISION = (
    aten._addmm_activation.default,
    aten._convolution.deprecated,
    aten._native_multi_head_attention.default,
    aten.linalg_vecdot.default,
    aten.scaled_dot_product_attention.default,
)
IN_FLOAT32 = (
    aten._grid_sampler_2d_cpu_fallback.default,
    aten._lu_with_info.default,
    aten.adaptive_avg_pool3d.default,
    aten.adaptive_max_pool3d.default,
    aten.avg_pool3d.default,
    aten.fake_quantize_per_tensor_affine.default,
    aten.fft_fft.default,
    aten.fft_fft2.default,
    aten.fft_fftn.default,
    aten.fft_hfft.default,
    aten.fft_ifft.default,
    aten.fft_ifft2.default,
    aten.fft_ifftn.default,
    aten.fft_ihfft.default,
    aten.fft_irfft.default,
    aten.fft_irfft2.default,
    aten.fft_irfftn.default,
    aten.fft_rfft.default,
    aten.fft_rfft2.default,
    aten.fft_rfftn.default,
    aten.fractional_max_pool2d.default,
    aten.fractional_max_pool3d.default,
    aten.geqrf.default,
    aten.grid_sampler.default,
    aten.grid_sampler_2d.default,
    aten.grid_sampler_3d.default,
    aten.huber_loss.default,
    aten.linalg_cholesky.default,
    aten.linalg_cholesky_ex.default,
    aten.linalg_cond.default,
    aten.linalg_cond.p_str,
    aten.linalg_eig.default,
    aten.linalg_eigh.default,
    aten.linalg_eigvals.default,
    aten.linalg_eigvalsh.default,
    aten.linalg_householder_product.default,
    aten.linalg_inv.default,
    aten.linalg_lstsq.default,
    aten.linalg_matrix_rank.default,
    aten.linalg_matrix_rank.atol_rtol_float,
    aten.linalg_matrix_rank.atol_rtol_tensor,
    aten.linalg_matrix_rank.tol_tensor,
    aten.linalg_qr.default,
    aten.linalg_solve.default,
    aten.linalg_svdvals.default,
    aten.linalg_tensorinv.default,
    aten.linalg_tensorsolve.default,
    aten.lu_solve.default,
    aten.max_pool3d.default,
    aten.max_unpool2d.default,
    aten.max_unpool3d.default,
    aten.nanquantile.default,
    aten.nanquantile.scalar,
    aten.orgqr.default,
    aten.ormqr.default,
    aten.pinverse.default,
    aten.poisson_nll_loss.default,
    aten.polar.default,
    aten.quantile.default,
    aten.quantile.scalar,
    aten.stft.default,
    aten.stft.center,
    aten.view_as_complex.default,
)


def _example(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    wide = x[3].reshape(1, 3, 2)
    with torch.autocast(x.device.type, torch.bfloat16):
        attended = F.scaled_dot_product_attention(wide, wide, wide.bfloat16())
        return attended, torch.linalg.vecdot(wide, wide.bfloat16())


autocast = Fix(
    "autocast",
    "does not cast for attention, `huber_loss`, `grid_sample`, FFTs, `quantile` and others",
    dtypes=(torch.float32,),
    example=_example,
)


@autocast.wrap(*IN_LOWER_PRECISION, *IN_FLOAT32, key=_KEY)
def _with_casts(op: OpOverload, stock: Kernel, *values: Any) -> Any:
    dtype = torch.get_autocast_dtype("xla") if op in IN_LOWER_PRECISION else torch.float32
    with dispatch_key(key_named(_KEY), on=False):
        return stock(*[_cast(value, dtype) for value in values])


def _cast(value: Any, dtype: torch.dtype) -> Any:
    is_eligible = is_on_xla(value) and value.is_floating_point() and value.dtype != torch.float64
    return value.to(dtype) if is_eligible else value
