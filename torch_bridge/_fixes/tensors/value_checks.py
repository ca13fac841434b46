"""Reporting an index or a label out of range, and an integer division by zero."""

import contextlib
import dataclasses
import functools
import itertools
import sys
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch

from torch_bridge._dispatch.examples import longs
from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._dispatch.planning import taking_numbers
from torch_bridge._dispatch.rules import installed, suspended_by
from torch_bridge._fixes.arguments import aten
from torch_bridge._fixes.tensors.callers import Line, calling_line
from torch_bridge._graph.spans import Finding, OwnRead, Spans, can_follow
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import targets, xla
from torch_bridge._runtime.dispatcher import OpOverload, current_autograd_node, name_of, unseen

Tensors = Sequence[torch.Tensor]
Kind = Literal["index", "label", "divisor"]

_INTEGERS = {torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_FROM_EITHER_END = {"index", "index_put", "index_fill", "take", "put"}


class OutOfRangeError(IndexError, RuntimeError):
    """The CPU raises either, by the op and even by the dimension."""


@dataclasses.dataclass
class _Check:
    """One operand of one call. An index or a label must be below `size`."""

    op: OpOverload
    line: Line
    kind: Kind
    size: int
    number: int = dataclasses.field(default_factory=itertools.count().__next__)
    is_reported: bool = False

    @property
    def name(self) -> str:
        return name_of(self.op).strip("_").partition("_forward")[0]

    def error(self, lowest: int, highest: int) -> Exception | None:
        """For a divisor, the span is that of `divisor == 0`."""
        first = -self.size if self.name in _FROM_EITHER_END else 0
        if first <= lowest and highest < self.size:
            return None
        call = f"{self.name} at {self.line.file}:{self.line.number}"
        if self.kind == "divisor":
            return RuntimeError(f"ZeroDivisionError: {call} divided an integer by zero")
        value = highest if highest >= self.size else lowest
        shown = f"{value} or beyond" if value in (-(2**31), 2**31 - 1) else value
        return OutOfRangeError(
            f"{call} got the {self.kind} {shown}, which is out of range [{first}, {self.size - 1}]"
        )


_devices: dict[torch.device, Spans[_Check]] = {}
_warned: set[tuple[str, Line]] = set()


def _forgetting() -> contextlib.ExitStack:
    undo = contextlib.ExitStack()
    undo.callback(_devices.clear)
    undo.callback(_warned.clear)
    return undo


def _example(x: torch.Tensor) -> bool:
    """Whether a token beyond the vocabulary is reported."""
    table = torch.nn.Embedding.from_pretrained(x)
    _warned.clear()
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        try:
            table(longs(x, 1, 4)).cpu()
        except (IndexError, RuntimeWarning):
            return True
    return False


value_checks = Fix(
    "value_checks",  # after "read_back" in the alphabet, so that its hooks see a call first
    "says nothing of an index or a label out of range, or of an integer division by zero",
    needs=("read_back",),
    dtypes=(torch.float32,),
    example=_example,
    while_on=_forgetting,
)


@value_checks.wrap(aten.embedding.default)
def _embedding(
    op: OpOverload, stock: Kernel, weight: torch.Tensor, indices: torch.Tensor, *rest: Any
) -> Any:
    return stock(weight, _checked(op, indices, "index", _length(weight, 0)), *rest)


@value_checks.wrap(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def _embedding_bag(
    op: OpOverload, stock: Kernel, weight: torch.Tensor, indices: torch.Tensor, *rest: Any
) -> Any:
    *_, include_last_offset, _padding_idx = rest
    if not include_last_offset:  # or the indices after it may be in no bag
        indices = _checked(op, indices, "index", _length(weight, 0))
    return stock(weight, indices, *rest)


@value_checks.wrap(
    aten.gather.default,
    aten.index_add.default,
    aten.index_copy.default,
    aten.index_fill.int_Scalar,
    aten.index_fill.int_Tensor,
    aten.index_reduce.default,
    aten.index_select.default,
    aten.scatter.reduce,
    aten.scatter.src,
    aten.scatter.value,
    aten.scatter.value_reduce,
    aten.scatter_add.default,
    aten.scatter_reduce.two,
)
def _along_dim(
    op: OpOverload, stock: Kernel, self: torch.Tensor, dim: int, index: torch.Tensor, *rest: Any
) -> Any:
    return stock(self, dim, _checked(op, index, "index", _length(self, dim)), *rest)


@value_checks.wrap(aten.take.default, aten.put.default)
def _flat(
    op: OpOverload, stock: Kernel, self: torch.Tensor, index: torch.Tensor, *rest: Any
) -> Any:
    return stock(self, _checked(op, index, "index", self.numel()), *rest)


@value_checks.wrap(aten.index.Tensor, aten.index_put.default)
def _subscript(
    op: OpOverload, stock: Kernel, self: torch.Tensor, indices: list[Any], *rest: Any
) -> Any:
    # Beside a mask or an empty index, an index may be broadcast to nothing.
    if all(
        i is None or (i.dtype in (torch.int32, torch.int64) and _has_elements(i)) for i in indices
    ):
        indices = list(indices)
        for dim, index in enumerate(indices):
            indices[dim] = _checked(op, index, "index", _length(self, dim))
    return stock(self, indices, *rest)


@value_checks.wrap(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def _nll_loss(
    op: OpOverload, stock: Kernel, self: torch.Tensor, target: torch.Tensor, *rest: Any
) -> Any:
    _weight, _reduction, ignore_index, *_ = rest
    target = _checked(op, target, "label", _length(self, int(self.ndim > 1)), ignore_index)
    return stock(self, target, *rest)


def checked_labels(scores: torch.Tensor, target: torch.Tensor, ignore_index: int) -> torch.Tensor:
    """For the rule of an op that has recorded `nll_loss` among its parts."""
    if value_checks.name not in installed:
        return target
    op = (aten.nll_loss2d_forward if scores.ndim > 2 else aten.nll_loss_forward).default
    classes = _length(scores, int(scores.ndim > 1))
    return _checked(op, target, "label", classes, ignore_index, depth=2)


@value_checks.wrap(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def _nll_loss_backward(
    op: OpOverload,
    stock: Kernel,
    grad_output: torch.Tensor,
    self: torch.Tensor,
    target: torch.Tensor,
    *rest: Any,
) -> Any:
    return _nll_loss(op, functools.partial(stock, grad_output), self, target, *rest)


@value_checks.wrap(
    aten.div.Tensor_mode,
    aten.floor_divide.default,
    aten.fmod.Scalar,
    aten.fmod.Tensor,
    aten.remainder.Scalar,
    aten.remainder.Scalar_Tensor,
    aten.remainder.Tensor,
)
def _division(op: OpOverload, stock: Kernel, self: Any, other: Any, *mode: str | None) -> Any:
    if _holds_integers(self) and mode != (None,):
        other = _checked(op, other, "divisor", 1)
    if name_of(op) not in installed:  # the op's own fix takes numbers, and torch_xla's kernel not
        stock = taking_numbers(op, stock)
    return stock(self, other, *mode)


def _length(x: torch.Tensor, dim: int) -> int:
    """0 if there is nothing to index, or no such dimension."""
    shape = x.shape or (1,)
    return shape[dim] if -len(shape) <= dim < len(shape) and _has_elements(x) else 0


def _holds_integers(x: Any) -> bool:
    if not isinstance(x, torch.Tensor):
        return isinstance(x, int)
    return x.dtype in _INTEGERS and _has_elements(x)


def _has_elements(x: torch.Tensor) -> bool:
    """False too if a size depends on the data, as only an execution could tell."""
    return all(type(size) is int and size for size in x.shape)


def _checked(
    op: OpOverload, x: Any, kind: Kind, size: int, ignored: int | None = None, depth: int = 1
) -> Any:
    """What the op must take in place of its operand `x`. Its rule is `depth` calls above."""
    is_number = not isinstance(x, torch.Tensor)
    if (is_number and x != 0) or not (type(size) is int and size and _holds_integers(x)):
        return x
    if suspended_by or (is_on_xla(x) and not can_follow()):
        return x
    if current_autograd_node():
        # A gradient repeats the forward op's indices, and may not need its result, as of a loss.
        spans = _devices.get(x.device) if is_on_xla(x) else None
        return spans.followed_already(x, size) if spans else x
    if not (line := calling_line(sys._getframe(depth))):
        return x
    check = _Check(op, line, kind, size)
    if is_on_xla(x):
        spans = _devices.get(x.device) or _devices.setdefault(x.device, Spans(x.device))
        return spans.follow(x, size, check, ignored, kind == "divisor")
    if is_number or x.is_cpu:
        with unseen():
            values = torch.as_tensor(x, dtype=torch.int64, device="cpu")
            values = values == 0 if kind == "divisor" else values
            values = values if ignored is None else values.masked_fill(values == ignored, 0)
            lowest, highest = map(int, values.aminmax())
        _report([(check, lowest, highest)])
    return x


def _report(findings: Iterable[Finding[_Check]]) -> None:
    errors = []
    for check, lowest, highest in sorted(findings, key=lambda found: found[0].number):
        if not check.is_reported and (error := check.error(lowest, highest)):
            check.is_reported = True  # an execution may repeat the op of an earlier one
            errors.append((check, error))
    for check, error in errors:
        if installed.get(value_checks.name):
            raise error
        if (check.name, check.line) not in _warned:
            _warned.add((check.name, check.line))
            message = f"{error}. The CPU raises here, and so does `enable(strict=True)`."
            warnings.warn_explicit(message, RuntimeWarning, *check.line)


def _spans_beside(tensors: Tensors) -> tuple[Spans[_Check] | None, Tensors]:
    on_xla = list(filter(is_on_xla, tensors)) if _devices else []
    return _devices.get(on_xla[0].device) if on_xla else None, on_xla


@value_checks.wrap(targets.STEP_MARKER, targets.COMPUTE_LIVE)
def _compute_all(stock: Kernel, device: str = "", *args: Any, **kwargs: Any) -> None:
    spans = _devices.get(xla.device_named(device)) if _devices else None
    if not spans:
        return stock(device, *args, **kwargs)
    with spans.joining_step() as overdue:
        stock(device, *args, **kwargs)
    return _report(overdue)


@value_checks.wrap(targets.COMPUTE)
def _compute_some(stock: Kernel, tensors: Tensors, *args: Any, **kwargs: Any) -> None:
    spans, on_xla = _spans_beside(tensors)
    if not spans:
        return stock(tensors, *args, **kwargs)
    with spans.joining(on_xla) as table:
        stock([*tensors, table.rows] if table else tensors, *args, **kwargs)
        if table:
            spans.expect(table, has_waited=kwargs.get("wait", False))
    return None


@value_checks.wrap(targets.TO_HOST)
def _read(stock: Kernel, tensors: Tensors) -> list[torch.Tensor]:
    spans, on_xla = _spans_beside(tensors)
    if not spans or isinstance(tensors, OwnRead):
        return stock(tensors)
    with spans.joining(on_xla) as table:
        results = stock([*tensors, table.rows] if table else tensors)
    findings = table.findings(results.pop()) if table else []
    _report([*spans.finished_before(on_xla), *findings])
    return results


@value_checks.wrap(aten._to_copy.default)
def _to_copy(stock: Kernel, self: torch.Tensor, *options: Any) -> torch.Tensor:
    result = stock(self, *options)
    if result.is_cpu and (spans := _devices.get(self.device)):
        _report(spans.finished_before([self]))
    return result
