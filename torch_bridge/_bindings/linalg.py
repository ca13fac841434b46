"""Matrix decompositions."""

import torch
from jax import Array

from torch_bridge._bindings.arguments import (
    aten,
)
from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._graph import runtime
from torch_bridge._graph.splice import Operand, Splice

svd = Fix(
    "svd",
    "mixes up the matrices of a batch, and so does the nuclear norm",
    dtypes=(torch.float32, torch.float64),
    example=lambda x: torch.linalg.matrix_norm(x[2:].view(3, 2, 2).clamp(-9, 9), "nuc"),
)


def _is_batch(A: torch.Tensor) -> bool:
    return A.ndim > 2


@svd.compose(aten._linalg_svd.default, when=_is_batch)
def _linalg_svd(
    stock: Kernel, A: torch.Tensor, full_matrices: bool, compute_uv: bool, driver: str | None
) -> tuple[torch.Tensor, ...]:
    with runtime.lazily():
        u, values, vh = stock(A, full_matrices, compute_uv, driver)
        # torch_xla computes all the values, but records one matrix's shape. A call restates it.
        actual = Operand.of_tensor(values)._replace(shape=(*A.shape[:-2], min(A.shape[-2:])))
        (values,) = Splice("singular_values", _same, [actual]).call([values])
    if compute_uv:  # it transposes the first two dimensions, not the last two
        vh = torch.transpose_copy(torch.transpose_copy(vh, 0, 1), -2, -1)
    return u, values, vh


def _same(x: Array) -> Array:
    return x
