"""Running an example on the device, and judging it by the CPU's result."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch

from torch_bridge._cli.programs import PROGRAMS, Program
from torch_bridge._diagnostics.compare import accuracy
from torch_bridge._diagnostics.compare.agreement import (
    DEFAULT_TOLERANCES,
    find_mismatch,
    is_inexact,
    sizes_of,
)
from torch_bridge._dispatch.examples import edge_values
from torch_bridge._dispatch.fix import Fix
from torch_bridge._runtime import xla
from torch_bridge._runtime.dispatcher import tree_leaves
from torch_bridge._switch import all_fixes, enabled

# The quick check takes those of these that a fix has, or else its first.
_USUAL_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.int8, torch.int64)

Example = Callable[[torch.Tensor], Any]


class Outcome(NamedTuple):
    """What came of an example on the device. `fault` is empty if it gave the CPU's result."""

    fault: str
    left_device: bool = False

    @property
    def status(self) -> Literal["ok", "differs", "on host"]:
        return "differs" if self.fault else "on host" if self.left_device else "ok"


def subjects() -> dict[str, Fix | Program]:
    """What can be checked here, which a fix of a library that is not installed cannot."""
    fixes = {name: f for name, f in all_fixes().items() if not f.library or f.library.is_known()}
    return {**fixes, **PROGRAMS}


def dtypes_of(subject: Fix | Program, every_dtype: bool = False) -> Sequence[torch.dtype]:
    usual = [dtype for dtype in subject.dtypes if dtype in _USUAL_DTYPES]
    if every_dtype and xla.platform() == "tpu":  # it has no true float64
        return [dtype for dtype in subject.dtypes if dtype.to_real() != torch.float64]
    return subject.dtypes if every_dtype else usual or subject.dtypes[:1]


def start_device() -> dict[str, Any]:
    """Start the runtime with the flags that `enable` gives it, and describe the device."""
    with enabled():
        xla.device()
    return xla.describe_device()


def check(name: str, every_dtype: bool, fixed: bool) -> list[Outcome]:
    """The example of a fix or a program in each dtype, on stock torch_xla or with the fixes on."""
    subject = subjects()[name]
    with enabled(None if fixed else []):
        return [attempt(subject.example, dtype) for dtype in dtypes_of(subject, every_dtype)]


def attempt(example: Example, dtype: torch.dtype) -> Outcome:
    device = xla.device()  # first, or a backward pass on the CPU would break the device's
    expected = _results_of(example, edge_values(dtype))
    fallbacks, products = xla.fallback_count(), xla.product_count()
    try:
        actual = _results_of(example, edge_values(dtype).to(device))
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        fault = f"raises {type(error).__name__}: {first_line}"
    else:
        fault = _difference(actual, expected, has_products=xla.product_count() > products)
    return Outcome(fault, xla.fallback_count() > fallbacks)


def _results_of(example: Example, x: torch.Tensor) -> list[torch.Tensor]:
    with warnings.catch_warnings(action="ignore"):  # torch's notes on its beta ops
        return [torch.as_tensor(leaf).detach().cpu() for leaf in tree_leaves(example(x))]


def _difference(
    actual: list[torch.Tensor], expected: list[torch.Tensor], *, has_products: bool
) -> str:
    usual = accuracy.on_device(DEFAULT_TOLERANCES)
    # The examples work on values near 1, and a difference that cancels keeps their error.
    tolerances = {dtype: (rtol, rtol) for dtype, (rtol, _) in usual.items()}
    for mine, theirs in zip(actual, expected, strict=True):
        allowances = []
        if has_products and is_inexact(theirs) and theirs.numel():
            allowances.append(accuracy.product_error() * sizes_of(theirs).max())
        if mismatch := find_mismatch(theirs, mine, tolerances, allowances):
            if not mismatch.elements:
                return mismatch.detail
            return f"gives {mismatch.elements[0].device}, the CPU {mismatch.elements[0].cpu}"
    return ""
