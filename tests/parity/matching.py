"""Which of OpInfo's operators exercise a fix, going by its name and those of its bindings."""

import functools
import re

from .checks import cells_of
from .checks.operators import operators

# What aten adds to an op's public name.
AFFIXES = re.compile(r"^_*(native_)?|(_with_indices)?(_backward(_data)?|_forward)?_*$")
# For the fixes whose ops OpInfo reaches only under another name.
OTHER_NAMES = {
    "adaptive_avg_pool": r"nn.functional.adaptive_avg_pool2d",
    "convolution": r"nn.functional.conv(1d|_transpose2d)",
    "svd": r"norm.nuc",
    "fft": r"fft.(fft|rfft2|irfft)",
    "im2col": r"nn.functional.unfold",
    "upsample_bicubic": r"nn.functional.interpolate.bicubic",
    "upsample_bilinear": r"nn.functional.interpolate.bilinear",
    "upsample_linear": r"nn.functional.interpolate.linear",
    "upsample_nearest": r"nn.functional.interpolate.nearest",
    "upsample_nearest_exact": r"nn.functional.interpolate.nearest-exact",
    "upsample_trilinear": r"nn.functional.interpolate.trilinear",
}


def operators_for(fix) -> set[str]:
    names = {fix.name, *(op.overloadpacket.__name__ for op in fix.ops)}
    stems, other = {AFFIXES.sub("", name) for name in names}, OTHER_NAMES.get(fix.name, "")
    return {
        key for key, known in _aten_names().items() if stems & known or re.fullmatch(other, key)
    }


@functools.cache
def _aten_names():
    """For each operator that has a cell, its names as aten would write them."""
    compared = {cell.op for check in ("sweep", "wide") for cell in cells_of(check)}
    return {
        key: {_in_aten(known.name) for known in (op, *op.aliases)}
        for key, op in operators(lambda op: True).items()
        if key in compared
    }


def _in_aten(name):
    return name.removeprefix("nn.functional.").replace(".", "_").lstrip("_")
