"""Running every fix's example on the CPU, on stock torch_xla and with the fixes on."""

import importlib.metadata
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_bridge._diagnostics.agreement import AT_UNIT_SCALE, find_mismatch
from torch_bridge._dispatch.dtypes import dtype_name
from torch_bridge._dispatch.examples import edge_values
from torch_bridge._dispatch.fix import Fix
from torch_bridge._graph import runtime
from torch_bridge._graph.torch_internals import tree_leaves
from torch_bridge._switch import all_fixes, enabled

# The quick check takes those of these that a fix has, or else its first.
_USUAL_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.int8, torch.int64)
_ROW = "{:<32} {:<9} {:>20} {:>20} {:>20}  {}"

Results = list[torch.Tensor] | Exception


class Outcome(NamedTuple):
    """What came of an example on the device."""

    results: Results
    left_device: bool

    def is_right(self, cpu: list[torch.Tensor]) -> bool:
        return not self.left_device and first_difference(self.results, cpu) is None


class Check(NamedTuple):
    """One fix's example at one dtype."""

    name: str
    dtype: torch.dtype
    cpu: list[torch.Tensor]
    stock: Outcome
    fixed: Outcome

    @property
    def verdict(self) -> str:
        if first_difference(self.fixed.results, self.cpu):
            return "DIFFERS"
        if self.fixed.left_device:
            return "ON HOST"
        return "ok" if self.stock.is_right(self.cpu) else "fixed"


def doctor(names: Sequence[str], every_dtype: bool) -> bool:
    """Print the versions and the table of results, and say whether every fixed result is right."""
    with enabled(names or None):  # rejects unknown names, and sets the flags before XLA starts
        runtime.device()
    packages = ("xla-ops", "torch", "torch_xla", "jax")
    print(", ".join(f"{package} {importlib.metadata.version(package)}" for package in packages))
    print(f"XLA device: {runtime.torch_xla().runtime.device_type()}\n")
    print(_ROW.format("op", "dtype", "CPU", "stock", "fixed", "").rstrip())
    checks = []
    for name in names or all_fixes():
        for check in run_checks(all_fixes()[name], every_dtype):
            checks.append(check)
            print(_row(check), flush=True)
    stock = sum(check.stock.is_right(check.cpu) for check in checks)
    fixed = sum(check.fixed.is_right(check.cpu) for check in checks)
    print(f"\nOf {len(checks)} checks, stock passes {stock} and fixed passes {fixed}.")
    print("A check passes if it gives the CPU's result and runs no op on the host.")
    return fixed == len(checks)


def usual_dtypes(fix: Fix) -> Sequence[torch.dtype]:
    return [dtype for dtype in fix.dtypes if dtype in _USUAL_DTYPES] or fix.dtypes[:1]


def run_checks(fix: Fix, every_dtype: bool) -> Iterator[Check]:
    inputs = [edge_values(dtype) for dtype in (fix.dtypes if every_dtype else usual_dtypes(fix))]
    with enabled(only=[]):
        stock = [attempt(fix.example, x) for x in inputs]
    with enabled():
        fixed = [attempt(fix.example, x) for x in inputs]
    for x, *on_device in zip(inputs, stock, fixed, strict=True):
        yield Check(fix.name, x.dtype, results_of(fix.example, x), *on_device)


def results_of(example: Callable[[torch.Tensor], Any], x: torch.Tensor) -> list[torch.Tensor]:
    with warnings.catch_warnings(action="ignore"):  # torch's notes on its beta ops
        return [torch.as_tensor(leaf).detach().cpu() for leaf in tree_leaves(example(x))]


def attempt(example: Callable[[torch.Tensor], Any], x: torch.Tensor) -> Outcome:
    """Run `example` on the device, for the CPU tensor `x`."""
    results: Results
    before = runtime.fallback_count()
    try:
        results = results_of(example, x.to(runtime.device()))
    except Exception as error:
        # Its traceback and its cause hold tensors that would fail the next sync.
        results = error.with_traceback(None)
        results.__cause__ = results.__context__ = None
    return Outcome(results, runtime.fallback_count() > before)


def first_difference(got: Results, want: list[torch.Tensor]) -> tuple[int, int] | None:
    """The first result that differs and its worst element, which is -1 for its shape or dtype."""
    if isinstance(got, Exception):
        return 0, 0
    for number, (mine, theirs) in enumerate(zip(got, want, strict=True)):
        if mismatch := find_mismatch(theirs, mine, AT_UNIT_SCALE):
            if not mismatch.elements:
                return number, -1
            return number, int(np.ravel_multi_index(mismatch.elements[0].position, theirs.shape))
    return None


def _row(check: Check) -> str:
    """Shows an element that fixed gets wrong, or else one that stock does."""
    stock, fixed = check.stock.results, check.fixed.results
    place = first_difference(fixed, check.cpu) or first_difference(stock, check.cpu)
    cells = [_cell(results, *(place or (0, 0))) for results in (check.cpu, stock, fixed)]
    if check.stock.left_device and not place:
        cells[1] = "on the host"
    return _ROW.format(check.name, dtype_name(check.dtype), *cells, check.verdict)


def _cell(results: Results, number: int, element: int) -> str:
    if isinstance(results, Exception):
        return type(results).__name__
    result = results[number]
    if element < 0 or element >= result.numel():
        return f"{dtype_name(result.dtype)}{list(result.shape)}"
    value = result.flatten()[element].item()
    return str(value) if isinstance(value, int) else f"{value:.6g}"
