"""`torch._grouped_mm`, which runs the experts of a mixture.

Slices at the offsets would make a new graph at every step. So each group is padded to whole
tiles of the mean group's size. However the rows fall, twice as many tiles as groups hold them, and
one batched product multiplies them all.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from torch_bridge._dispatch.examples import longs
from torch_bridge._dispatch.fix import Fix
from torch_bridge._fixes.arguments import aten
from torch_bridge._runtime.dispatcher import with_views

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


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
@with_views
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
    offs = offs.to(self.device)
    if self.ndim == 3:
        return _grouped_rows(mat2.mT, self.mT, offs).mT
    if mat2.ndim == 3:
        return _grouped_rows(self, mat2, offs)
    return _grouped_sums(self.mT, mat2, offs)


class _Tiles(NamedTuple):
    """Runs of equal length that cover the rows, each within one group."""

    groups: torch.Tensor  # of each tile
    rows: torch.Tensor  # of each place in each tile; `length` for a place past its group's end
    places: torch.Tensor  # of each row, in the flattened tiles; `rows.numel()` if in no group


def _tiles(ends: torch.Tensor, length: int) -> _Tiles:
    size = -(-length // len(ends))
    count = min(length, length // size + len(ends))

    def numbers(stop: int) -> torch.Tensor:
        return torch.arange(stop, dtype=ends.dtype, device=ends.device)

    def group_of(positions: torch.Tensor, limits: torch.Tensor) -> torch.Tensor:
        return (positions[:, None] >= limits[:-1]).sum(1)

    sizes = ends.diff(prepend=ends.new_zeros(1))
    tiles = (sizes + size - 1) // size
    tile_ends = tiles.cumsum(0, dtype=ends.dtype)
    shifts = (tile_ends - tiles) * size - (ends - sizes)  # from a group's rows to their places
    groups = group_of(numbers(count), tile_ends)
    rows = numbers(count * size).view(count, size) - shifts[groups, None]
    places = numbers(length) + shifts[group_of(numbers(length), ends)]
    return _Tiles(
        groups,
        rows.where(rows < ends[groups, None], length),
        places.where(numbers(length) < ends[-1], count * size),
    )


def _rows_or_zeros(matrix: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return F.pad(matrix, (0, 0, 0, 1))[rows]


def _grouped_rows(rows: torch.Tensor, matrices: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    """Each row times its group's matrix. Rows in no group, which the CPU leaves unset, are 0."""
    if not (rows.numel() and matrices.numel()):
        return rows.new_zeros(len(rows), matrices.shape[2])
    tiles = _tiles(offs, len(rows))
    products = _rows_or_zeros(rows, tiles.rows) @ matrices[tiles.groups]
    return _rows_or_zeros(products.flatten(0, 1), tiles.places)


def _grouped_sums(left: torch.Tensor, right: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    """`left.T @ right` over each group's rows, in float32 so that the tiles add up unrounded."""
    sums = left.new_zeros(len(offs), left.shape[1], right.shape[1], dtype=torch.float32)
    if sums.numel() and len(left):
        tiles = _tiles(offs, len(left))
        lefts, rights = (_rows_or_zeros(x, tiles.rows).float() for x in (left, right))
        sums = sums.index_add(0, tiles.groups, lefts.mT @ rights)
    return sums.to(left.dtype)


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
