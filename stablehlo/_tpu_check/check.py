"""Compiling every op at every dtype, and reporting what falls short."""

import collections
import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from stablehlo._call import op_named
from stablehlo._lowering import Module, lower
from stablehlo._tpu_check.catalog import Example, examples
from stablehlo._tpu_check.compiler import Compiled, Rejected
from stablehlo._worker import WorkerLost

# Every dtype that torch_xla has.
DTYPES = (
    "bool",
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64"),
    *("complex64", "complex128"),
)
_ROW = "{:<32}{:<5}{:>8}{:>9}  {:<13}{:>7}{:>13}{:>14}  {}"
_MIXES_ELEMENTS = re.compile(
    r"hlo\.\w*(reduce(?!_precision)|sort|top_k|gather|scatter|slice|pad|concatenate|reverse"
    r"|transpose|dot|convolution|fft|cholesky|solve)"
)

Compiler = Callable[[Module, str], Compiled]


@dataclasses.dataclass(frozen=True)
class Case:
    """One module to compile. In its place stands the exception, if tracing raised one."""

    dtype: str
    module: Module | Exception
    elementwise: bool = False

    @property
    def refused(self) -> bool:
        """Whether the op declines the dtype, before anything could reach a device."""
        return isinstance(self.module, TypeError | ValueError | NotImplementedError)


def op_cases(
    names: Sequence[str], dtypes: Sequence[str], size: int, gradients: bool
) -> Iterator[tuple[str, list[Case]]]:
    """The cases of the ops in `names`, or of all. Each is lowered when its turn comes."""
    catalogs = {dtype: examples((size, size), dtype) for dtype in dtypes}
    wanted = {op_named(name) for name in names}
    keys = [key for key, e in catalogs[dtypes[0]].items() if not names or e.fn in wanted]

    def rows() -> Iterator[tuple[str, list[Case]]]:
        for key in keys:
            chosen = {dtype: catalog[key] for dtype, catalog in catalogs.items()}
            modules = {dtype: _lowered(e, *e.inputs) for dtype, e in chosen.items()}
            cases = [Case(dtype, m, is_elementwise(m)) for dtype, m in modules.items()]
            yield key, cases
            if gradients and (backward := [*_gradient_cases(chosen, cases)]):
                yield f"{key} (gradient)", backward

    return rows()


def is_elementwise(module: Module | Exception) -> bool:
    """Whether each element of the one result comes from the same place in the inputs."""
    if isinstance(module, Exception):
        return False
    shapes = [result.shape for result in jax.tree.leaves(module.outputs)]
    return shapes == [module.inputs[0].shape] and not _MIXES_ELEMENTS.search(module.text)


class Check:
    """Prints a row for each op and chip, with the worst figures over its dtypes."""

    def __init__(
        self, compiler: Compiler, chips: Sequence[str], max_seconds: float, allowed: Sequence[str]
    ) -> None:
        self._allowed = allowed
        self._compiler, self._chips, self._max_seconds = compiler, chips, max_seconds
        self._lacks: dict[tuple[str, str], bool] = {}
        self._problems: list[str] = []
        self._totals: collections.Counter[str] = collections.Counter()

    def run(self, rows: Iterator[tuple[str, list[Case]]]) -> bool:
        """Whether every case compiled in time, and each elementwise one as one kernel."""
        heads = (
            "compiled",
            "seconds",
            "slowest",
            "kernels",
            "accessed MB",
            "temporary MB",
            "refuses",
        )
        print(_ROW.format("op", "chip", *heads))
        for name, cases in rows:
            refused = " ".join(case.dtype for case in cases if case.refused)
            for chip in self._chips:
                known = len(self._problems)
                done = {c.dtype: found for c in cases if (found := self._try(name, c, chip))}
                figures = _worst(done) if done else ("-",) * 5
                row = _ROW.format(name, chip, f"{len(done)}/{len(cases)}", *figures, refused)
                print(row.rstrip(), *self._problems[known:], sep="\n  ", flush=True)
        print()
        for (chip, dtype), lacks in self._lacks.items():
            if lacks:
                print(f"{chip} has no {dtype} with this libtpu: even x + y is rejected")
        counts = ", ".join(f"{count} {outcome}" for outcome, count in sorted(self._totals.items()))
        print(f"{counts}; {len(self._problems)} problems")
        return not self._problems

    def _try(self, name: str, case: Case, chip: str) -> Compiled | None:
        if case.refused:
            self._totals["refused by the op"] += 1
            return None
        if case.dtype in DTYPES and self._chip_lacks(chip, case.dtype):
            self._totals["of a dtype that the chip lacks"] += 1
            return None
        where = f"{name} {case.dtype} on {chip}"
        if isinstance(case.module, Exception):
            self._totals["failed in tracing"] += 1
            self._problems.append(f"FAILED {where}: {case.module!r}")
            return None
        try:
            compiled = self._compiler(case.module, chip)
        except (Rejected, WorkerLost) as error:
            outcome = "rejected" if isinstance(error, Rejected) else "aborted"
            if outcome == "rejected" and f"{name}:{case.dtype}" in self._allowed:
                self._totals[f"rejected as allowed ({name} {case.dtype})"] += 1
                return None
            self._totals[outcome] += 1
            self._problems.append(f"{outcome.upper()} {where}: {error}")
            return None
        self._totals["compiled"] += 1
        if compiled.seconds > self._max_seconds:
            self._problems.append(f"SLOW {where}: {compiled.seconds:.1f} s")
        # A TPU emulates wider types with pairs: even a float64 product takes two kernels.
        if case.elementwise and compiled.kernels > 1 and jnp.dtype(case.dtype).itemsize <= 4:
            self._problems.append(f"UNFUSED {where}: {compiled.kernels} kernels")
        return compiled

    def _chip_lacks(self, chip: str, dtype: str) -> bool:
        if (chip, dtype) not in self._lacks:
            x = jax.ShapeDtypeStruct((8,), dtype)
            try:
                self._compiler(lower(jnp.add, x, x, platform="tpu"), chip)
                self._lacks[chip, dtype] = False
            except (Rejected, WorkerLost):
                self._lacks[chip, dtype] = True
        return self._lacks[chip, dtype]


def _lowered(fn: Callable[..., Any], *inputs: Any) -> Module | Exception:
    try:
        return lower(fn, *inputs, platform="tpu")
    except Exception as error:
        return error


def _gradient_cases(chosen: Mapping[str, Example], cases: Sequence[Case]) -> Iterator[Case]:
    for case in cases:
        results = _inexact(case.module.outputs) if isinstance(case.module, Module) else []
        if results and jnp.issubdtype(case.dtype, jnp.inexact):
            example = chosen[case.dtype]
            yield Case(case.dtype, _lowered(_pullback(example), *example.inputs, *results))


def _pullback(example: Example) -> Callable[..., Any]:
    """The function from (*inputs, *cotangents of the inexact results) to the gradients."""

    def gradients(*arrays: jax.Array) -> list[jax.Array]:
        inputs, cotangents = arrays[: len(example.inputs)], arrays[len(example.inputs) :]
        _, vjp = jax.vjp(lambda *primals: _inexact(example(*primals)), *inputs)
        return _inexact(vjp(list(cotangents)))

    return gradients


def _inexact(tree: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.inexact)]


def _worst(results: Mapping[str, Compiled]) -> tuple[str, ...]:
    columns = zip(*map(dataclasses.astuple, results.values()), strict=True)
    seconds, kernels, accessed, temporary = map(max, columns)
    slowest = max(results, key=lambda dtype: results[dtype].seconds)
    return (
        f"{seconds:.2f}",
        slowest,
        str(kernels),
        f"{accessed / 1e6:.1f}",
        f"{temporary / 1e6:.1f}",
    )
