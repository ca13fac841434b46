"""`torch._grouped_mm`, which runs the experts of a mixture."""

import torch

from torch_bridge._dispatch.examples import longs
from torch_bridge._dispatch.fix import Fix
from torch_bridge._fixes.arguments import aten
from torch_bridge._graph.plans import spliced
from torch_bridge._runtime import xla
from xla_ops.internal import grouped_product

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_grouped_product = spliced(grouped_product)


def _example(x: torch.Tensor) -> torch.Tensor:
    rows, offsets = x[2:].repeat(2, 4), longs(x, 1, 4).int()
    return aten._grouped_mm(rows, x.new_ones(2, 24, 8).tril(), offsets)


grouped_mm = Fix(
    "grouped_mm",
    "crashes the process",
    dtypes=_DTYPES,
    example=_example,
)


@grouped_mm.wrap(aten._grouped_mm.default)
def _grouped_mm(
    self: torch.Tensor,
    mat2: torch.Tensor,
    offs: torch.Tensor | None,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype | None,
) -> torch.Tensor:
    _check(self, mat2, offs, bias, out_dtype)
    if offs is None:
        return torch.bmm(self, mat2)
    return _grouped_product(self, mat2, offs, xla.matmul_precision())


def _check(
    self: torch.Tensor,
    mat2: torch.Tensor,
    offs: torch.Tensor | None,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype | None,
) -> None:
    """The CPU cannot check for us: it also wants aligned strides, which XLA tensors lack."""
    ranks = {self.ndim, mat2.ndim}
    if not ranks <= {2, 3}:
        raise RuntimeError(f"_grouped_mm takes 2 or 3 dimensions, not {self.ndim} and {mat2.ndim}")
    if self.shape[-1] != mat2.shape[-2]:
        raise RuntimeError(f"_grouped_mm cannot multiply {list(self.shape)} by {list(mat2.shape)}")
    if self.dtype != mat2.dtype or self.dtype not in _DTYPES:
        found = f"{self.dtype} and {mat2.dtype}"
        raise RuntimeError(f"_grouped_mm takes one float dtype of up to 32 bits, not {found}")
    if (offs is None) == (2 in ranks):
        raise RuntimeError("_grouped_mm takes `offs` if, and only if, an operand has 2 dimensions")
    if offs is not None:
        groups = next((len(x) for x in (self, mat2) if x.ndim == 3), offs.numel())
        if (offs.dtype, offs.shape) != (torch.int32, (groups,)):
            found = f"{offs.dtype} of shape {list(offs.shape)}"
            raise RuntimeError(f"_grouped_mm takes {groups} int32 offsets in a row, not {found}")
    if bias is not None or out_dtype not in (None, self.dtype):
        raise RuntimeError("_grouped_mm takes neither a bias nor another output dtype")
