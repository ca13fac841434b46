"""What `compare` returns, as values, as text and as HTML."""

import dataclasses
import html
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch_bridge._diagnostics.compare.agreement import Element, Kind, Mismatch
from torch_bridge._diagnostics.sites import Site

_LISTED_ROWS = 10


@dataclasses.dataclass(frozen=True)
class Difference(Site):
    """An op whose own result differs. If no op does, `op` names an output that differs.

    Attributes:
        kind: "nan", "infinity", "dtype", "shape", "value" or "exception"; "scale" for a random
            result that is too large or too small; "tie" for weights that `Module.to` unties.
        detail: The difference in words.
        count: How many elements differ.
        elements: The worst few, each with its `position`, `cpu` value and `device` value.
        fix: The fix that removes the difference; None if there is none, or it is on already.
    """

    kind: Kind
    detail: str
    count: int
    elements: tuple[Element, ...]
    fix: str | None


def difference_at(site: Site, mismatch: Mismatch, fix: str | None = None) -> Difference:
    return Difference(**vars(site), **vars(mismatch), fix=fix)


@dataclasses.dataclass(frozen=True)
class Fallback(Site):
    """An op that torch_xla ran on the host, `count` times. `fix` replaces it, or is None."""

    count: int
    fix: str | None


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The result of `compare`. It is true if it is `ok`.

    Attributes:
        differences: Every difference: those of ops in the order of the run, then the others.
        fallbacks: The ops that ran on the host. They are slow, but no difference.
        checked: How many ops were compared.
        notes: What could not be compared.
    """

    differences: tuple[Difference, ...]
    fallbacks: tuple[Fallback, ...]
    checked: int
    notes: tuple[str, ...]
    _differing_ops: int
    _write_script: Callable[[Path], None] | None

    @property
    def ok(self) -> bool:
        """Whether the device agrees with the CPU."""
        return not self.differences

    @property
    def first(self) -> Difference | None:
        """The first difference, or None."""
        return self.differences[0] if self.differences else None

    def write_script(self, path: str | os.PathLike[str]) -> Path:
        """Write a script that runs the first differing op on both sides, and fails as they differ.

        The script holds the op's inputs. If they exceed a megabyte, they go beside it, in a file
        of the same name with ".pt" added.
        """
        if self._write_script is None:
            reason = "the first op that differs is random, or has no single answer on the CPU"
            reason = reason if self._differing_ops else "no op differs"
            raise ValueError(f"there is no script to write: {reason}")
        self._write_script(Path(path))
        return Path(path)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        blocks = [self._headline()]
        for title, rows in self._tables():
            widths = [max(len(row[i]) for row in rows) for i in range(len(rows[0]))]
            lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
            blocks.append("\n  ".join([title, *lines]))
        return "\n\n".join([*blocks, *self.notes])

    def _repr_html_(self) -> str:
        def element(tag: str, text: str) -> str:
            return f'<{tag} style="text-align: left">{html.escape(text)}</{tag}>'

        blocks = [element("p", self._headline())]
        for title, rows in self._tables():
            lines = "".join(f"<tr>{''.join(element('td', c) for c in row)}</tr>" for row in rows)
            blocks.append(f"{element('h4', title)}<table>{lines}</table>")
        blocks += [element("p", note) for note in self.notes]
        # The class keeps Jupyter from reading `$` in a user's text as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(blocks)}</div>'

    def _headline(self) -> str:
        checked = f"{self.checked} op{'s' * (self.checked != 1)} checked"
        if self.ok:
            return f"The device matches the CPU ({checked})."
        if self._differing_ops:
            return f"The device differs from the CPU in {self._differing_ops} of {checked}."
        headline = f"No single op differs ({checked}), but the whole program does."
        if self.differences[0].fix or self.differences[0].kind == "tie":
            return headline
        return (
            f"{headline} Look for a branch on the device, for rounding that grows, or for ops "
            "that the compiler fused."
        )

    def _tables(self) -> Iterator[tuple[str, list[tuple[str, ...]]]]:
        if first := self.first:
            rows = [
                ("op", _op(first)),
                ("module", _module(first)),
                ("source", first.source or ""),
                ("kind", f"{first.kind}: {first.detail}"),
                *(("at " + str(list(e.position)), _values(e)) for e in first.elements),
                ("fix", _advice(first.fix, self._differing_ops > 0)),
            ]
            yield "First difference", [row for row in rows if row[1]]
        if later := self.differences[1:]:
            yield "Later differences", _rows([(d, d.kind) for d in later])
        if self.fallbacks:
            yield "Ran on the host", _rows([(f, f"{f.count}x") for f in self.fallbacks])


def _rows(entries: list[tuple[Any, str]]) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = [
        (_op(site), what, _module(site), site.source or "", f"fix: {site.fix}" if site.fix else "")
        for site, what in dict.fromkeys(entries)
    ]
    if len(rows) > _LISTED_ROWS:
        rows[_LISTED_ROWS:] = [(f"and {len(rows) - _LISTED_ROWS} more", "", "", "", "")]
    return rows


def _op(site: Site) -> str:
    return site.op + " (backward)" * site.backward


def _module(site: Site) -> str:
    return "(the model itself)" if site.module == "" else site.module or ""


def _values(element: Element) -> str:
    cpu, device = (f"{x:.8g}" if isinstance(x, float) else str(x) for x in element[1:])
    if cpu == device:
        cpu, device = map(repr, element[1:])
    return f"{cpu} on the CPU, {device} on the device"


def _advice(fix: str | None, of_an_op: bool) -> str:
    if fix is None:
        return "torch_bridge.enable() does not fix this"
    return f"torch_bridge.enable() fixes this{' op' * of_an_op} ({fix})"
