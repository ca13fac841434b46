"""Matrix decompositions."""

from typing import Any

import torch

from torch_bridge._kernel import Kernel
from torch_bridge._registry import Fix
from torch_bridge._splice import Operand, Splice

svd = Fix(
    "svd",
    "mixes up the matrices of a batch, and so does the nuclear norm",
    (torch.float32, torch.float64),
    lambda x: torch.linalg.matrix_norm(x[2:].view(3, 2, 2).clamp(-9, 9), "nuc"),
)


@svd.compose("_linalg_svd", when=lambda x, *_: x.ndim > 2)
def _batched_svd(
    stock: Kernel, x: torch.Tensor, full: bool, with_vectors: bool, driver: Any
) -> tuple[torch.Tensor, ...]:
    u, values, vh = stock(x, full, with_vectors, driver)
    # torch_xla computes every matrix's values, but records the shape of one. A call restates it.
    actual = Operand.of_tensor(values)._replace(shape=(*x.shape[:-2], min(x.shape[-2:])))
    (values,) = Splice("singular_values", _same, [actual]).call([values])
    if with_vectors:  # it transposes the first two dimensions, not the last two
        vh = torch.transpose_copy(torch.transpose_copy(vh, 0, 1), -2, -1)
    return u, values, vh


def _same(x: Any) -> Any:
    return x
