"""Running every fix's example on the CPU, on stock torch_xla and with the fixes on."""

import importlib.metadata
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from torch_bridge import _runtime
from torch_bridge._diagnostics.agreement import find_mismatch
from torch_bridge._edges import edge_values
from torch_bridge._registry import Fix, all_fixes
from torch_bridge._switch import enabled

_MARGINS = {torch.float16: 2e-3, torch.bfloat16: 2e-2, torch.float32: 1e-5, torch.float64: 1e-9}
_TOLERANCES = {dtype: (margin, margin) for dtype, margin in _MARGINS.items()}
# The quick check takes those of these that a fix has, or else its first.
_USUAL_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.int8, torch.int64)
_ROW = "{:<32} {:<9} {:>20} {:>20} {:>20}  {}"

Outcome = list[torch.Tensor] | Exception


class Check(NamedTuple):
    """One fix's example at one dtype."""

    name: str
    dtype: torch.dtype
    cpu: list[torch.Tensor]
    stock: Outcome
    fixed: Outcome

    @property
    def stock_ok(self) -> bool:
        return first_difference(self.stock, self.cpu) is None

    @property
    def fixed_ok(self) -> bool:
        return first_difference(self.fixed, self.cpu) is None


def doctor(names: Sequence[str], every_dtype: bool) -> bool:
    """Print the versions and the table of results, and say whether every fixed result is right."""
    with enabled(names or None):  # rejects unknown names, and sets the flags before XLA starts
        _runtime.device()
    packages = ("xla-ops", "torch", "torch_xla", "jax")
    print(", ".join(f"{package} {importlib.metadata.version(package)}" for package in packages))
    print(f"XLA device: {_runtime.torch_xla().runtime.device_type()}\n")
    print(_ROW.format("op", "dtype", "CPU", "stock", "fixed", "").rstrip())
    checks = []
    for name in names or all_fixes():
        for check in run_checks(all_fixes()[name], every_dtype):
            checks.append(check)
            print(_row(check), flush=True)
    stock, fixed = sum(c.stock_ok for c in checks), sum(c.fixed_ok for c in checks)
    print(f"\nOf {len(checks)} checks, stock matches the CPU in {stock} and fixed in {fixed}.")
    return fixed == len(checks)


def run_checks(fix: Fix, every_dtype: bool) -> Iterator[Check]:
    usual = [dtype for dtype in fix.dtypes if every_dtype or dtype in _USUAL_DTYPES]
    inputs = [edge_values(dtype) for dtype in usual or fix.dtypes[:1]]
    device = _runtime.device()
    with enabled(only=[]):
        stock = [attempt(fix.example, x.to(device)) for x in inputs]
    with enabled():
        fixed = [attempt(fix.example, x.to(device)) for x in inputs]
    for x, *on_device in zip(inputs, stock, fixed, strict=True):
        yield Check(fix.name, x.dtype, results_of(fix.example, x), *on_device)


def results_of(example: Callable[[torch.Tensor], Any], x: torch.Tensor) -> list[torch.Tensor]:
    with warnings.catch_warnings(action="ignore"):  # torch's notes on its beta ops
        return [torch.as_tensor(leaf).detach().cpu() for leaf in tree_leaves(example(x))]


def attempt(example: Callable[[torch.Tensor], Any], x: torch.Tensor) -> Outcome:
    try:
        return results_of(example, x)
    except Exception as error:
        return error.with_traceback(None)  # which holds tensors that would fail the next sync


def first_difference(got: Outcome, want: list[torch.Tensor]) -> tuple[int, int] | None:
    """The first result that differs and its worst element, which is -1 for its shape or dtype."""
    if isinstance(got, Exception):
        return 0, 0
    for number, (mine, theirs) in enumerate(zip(got, want, strict=True)):
        if mismatch := find_mismatch(theirs, mine, _TOLERANCES):
            if not mismatch.elements:
                return number, -1
            return number, int(np.ravel_multi_index(mismatch.elements[0].position, theirs.shape))
    return None


def _row(check: Check) -> str:
    """Shows an element that fixed gets wrong, or else one that stock does."""
    differences = (first_difference(outcome, check.cpu) for outcome in (check.fixed, check.stock))
    place = next((found for found in differences if found), (0, 0))
    cells = (_cell(outcome, *place) for outcome in (check.cpu, check.stock, check.fixed))
    verdict = "DIFFERS" if not check.fixed_ok else "ok" if check.stock_ok else "fixed"
    return _ROW.format(check.name, dtype_name(check.dtype), *cells, verdict)


def _cell(outcome: Outcome, number: int, element: int) -> str:
    if isinstance(outcome, Exception):
        return type(outcome).__name__
    result = outcome[number]
    if element < 0 or element >= result.numel():
        return f"{dtype_name(result.dtype)}{list(result.shape)}"
    value = result.flatten()[element].item()
    return str(value) if isinstance(value, int) else f"{value:.6g}"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
