"""Whether two results agree, and if not, how they differ."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import torch

Kind = Literal["nan", "infinity", "dtype", "shape", "value", "scale", "exception", "tie"]
Tolerances = Mapping[torch.dtype, tuple[float, float]]

# (rtol, atol). Integers and bools must be equal.
DEFAULT_TOLERANCES: Tolerances = {
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float16: (2e-3, 1e-5),
    torch.float32: (1e-5, 1e-6),
    torch.float64: (1e-10, 1e-12),
}
_LISTED_ELEMENTS = 5


class Element(NamedTuple):
    """One element that differs."""

    position: tuple[int, ...]
    cpu: Any
    device: Any


@dataclasses.dataclass(frozen=True)
class Mismatch:
    """How the device's result differs from the CPU's."""

    kind: Kind
    detail: str
    count: int = 0
    elements: tuple[Element, ...] = ()


def checked_tolerances(overrides: Tolerances) -> Tolerances:
    """The defaults with `overrides` put over them."""
    if not isinstance(overrides, Mapping):
        raise TypeError(f"tolerances must map dtypes to (rtol, atol), got {overrides!r}")
    tolerances = dict(DEFAULT_TOLERANCES)
    for dtype, pair in overrides.items():
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"the keys of tolerances must be torch dtypes, got {dtype!r}")
        try:
            rtol, atol = map(float, pair)
        except (TypeError, ValueError):
            rtol = atol = math.nan
        if not (rtol >= 0 and atol >= 0):
            raise ValueError(f"the tolerance of {dtype} must be (rtol, atol) >= 0, got {pair!r}")
        tolerances[dtype] = rtol, atol
    return tolerances


def tolerance_of(dtype: torch.dtype, tolerances: Tolerances) -> tuple[float, float]:
    return tolerances.get(dtype) or tolerances.get(dtype.to_real(), (0.0, 0.0))


def find_mismatch(
    cpu: torch.Tensor,
    device: torch.Tensor,
    tolerances: Tolerances,
    allowances: Iterable[torch.Tensor | float] = (),
) -> Mismatch | None:
    """Compare two CPU tensors. Any one of `allowances` may widen an element's tolerance."""
    if cpu.shape != device.shape:
        shapes = f"{tuple(cpu.shape)} on the CPU, {tuple(device.shape)} on the device"
        return Mismatch("shape", f"the shape is {shapes}")
    if cpu.dtype != device.dtype:
        return Mismatch(
            "dtype", f"the dtype is {cpu.dtype} on the CPU, {device.dtype} on the device"
        )
    cpu, device = cpu.to_dense(), device.to_dense()
    if torch.equal(cpu, device):
        return None
    rtol, atol = tolerance_of(cpu.dtype, tolerances)
    expected, actual = _parts(in_wider_dtype(cpu)), _parts(in_wider_dtype(device))
    error = (actual - expected).abs()
    finite = expected.isfinite() & actual.isfinite()
    nan = expected.isnan() != actual.isnan()
    infinity = ~finite & ~expected.isnan() & ~actual.isnan() & (expected != actual)
    value = finite & (_parts(cpu) != _parts(device))  # not widened: int64 must stay exact
    if rtol or atol:
        excess = error - (atol + rtol * expected.abs())
        value &= excess > 0
        remaining = iter(allowances)  # costly, so drawn only while an element needs one
        while value.any() and (allowance := next(remaining, None)) is not None:
            value &= ~(excess <= torch.as_tensor(allowance)[..., None])
    kinds: dict[Kind, torch.Tensor] = {"nan": nan, "infinity": infinity, "value": value}
    for kind, wrong in kinds.items():
        if wrong.any():
            count = int((nan | infinity | value).any(-1).sum())
            sizes = torch.where(wrong, error.nan_to_num(1.0, 1.0).clamp(min=1e-37), 0).amax(-1)
            detail = f"{count} of {cpu.numel()} elements differ"
            return Mismatch(kind, detail, count, _worst(sizes, cpu, device))
    return None


def exception_mismatch(cpu: Exception | None, device: Exception | None) -> Mismatch | None:
    if type(cpu) is type(device):
        return None
    return Mismatch("exception", f"the CPU {_outcome(cpu)}; the device {_outcome(device)}")


def sizes_of(x: torch.Tensor) -> torch.Tensor:
    """The absolute values of `x`, with 0 for what is not finite and for masks."""
    sizes = in_wider_dtype(x.to_dense()).abs()
    return torch.where(sizes < torch.finfo(x.dtype).max / 2, sizes, 0) if is_inexact(x) else sizes


def is_inexact(x: torch.Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def in_wider_dtype(x: torch.Tensor) -> torch.Tensor:
    """`x` in a dtype that can hold the difference of two of its values."""
    if x.is_complex():
        return x.to(torch.complex128)
    return x.float() if x.itemsize <= 2 else x.double()


def _parts(x: torch.Tensor) -> torch.Tensor:
    """`x` with a last dimension for its real part and, if it has one, its imaginary part."""
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x[..., None]


def _worst(error: torch.Tensor, cpu: torch.Tensor, device: torch.Tensor) -> tuple[Element, ...]:
    flat = error.flatten().nonzero()[:, 0]
    order = error.flatten()[flat].argsort(descending=True, stable=True)[:_LISTED_ELEMENTS]
    positions = [tuple(map(int, torch.unravel_index(i, error.shape))) for i in flat[order]]
    return tuple(Element(p, cpu[p].item(), device[p].item()) for p in positions)


def _outcome(error: Exception | None) -> str:
    if error is None:
        return "gives a result"
    first_line = str(error).strip().partition("\n")[0]
    return f"raises {type(error).__name__}: {first_line}"
