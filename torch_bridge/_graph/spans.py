"""Learning the span of an operand from the execution that uses it, and from no other.

The operand passes through a node that only its op uses. We hold that node, and add its span to an
execution if it is part of that graph already. So which spans are computed depends on the graph
alone, and a graph that stock compiles once is compiled once.
"""

import collections
import contextlib
import dataclasses
import weakref
from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from torch_bridge._graph.markers import device_locks
from torch_bridge._graph.plans import spliced
from torch_bridge._graph.wiring import upload_kind
from torch_bridge._runtime import nodes, xla
from xla_ops.internal import span, span_of_zeros

Tag = TypeVar("Tag")
# An operand's tag, its lowest value and its highest.
Finding = tuple[Tag, int, int]

# Every `sync()` visits each live tensor, so no more tables than this wait for a read-back.
_MAX_UNREAD = 64
_FIRST_SWEEP = 16


def _followed(x: Array) -> Array:
    return x


def _span_table(*spans: Array) -> Array:
    return jnp.stack(spans)


_pass_through, _tabulate = spliced(_followed), spliced(_span_table)
_span, _span_of_zeros = spliced(span, ["ignored"]), spliced(span_of_zeros)


def can_follow() -> bool:
    """An eager op is an execution of its own, and reading a sharded result takes another."""
    is_spmd = xla.torch_xla().runtime.is_spmd()
    return not (xla.is_eager() or is_spmd) and upload_kind() is not None


@dataclasses.dataclass(eq=False)
class _Followed(Generic[Tag]):
    tag: Tag
    operand: torch.Tensor
    ignored: int | None
    of_zeros: bool
    # Whether the program was seen to hold the node, since it was made or last computed.
    is_wanted: bool = False


class Table(NamedTuple, Generic[Tag]):
    """The spans that one execution computes, a row for each tag."""

    rows: torch.Tensor
    tags: list[Tag]
    # No tensor that was made before this one depends on any of the operands.
    oldest: int

    def findings(self, on_host: torch.Tensor) -> list[Finding[Tag]]:
        return list(zip(self.tags, *on_host.T.tolist(), strict=True))


class OwnRead(list[torch.Tensor]):
    """Tables on their way to the host. This is no read-back of the program's."""


class Spans(Generic[Tag]):
    """The operands that are being followed on one device."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._lock = device, device_locks[device.index]
        # Ops append to it without the lock, which a read-back in another thread can hold for long.
        self._followed: collections.deque[_Followed[Tag]] = collections.deque()
        self._unread: collections.deque[Table[Tag]] = collections.deque()
        self._by_source = weakref.WeakValueDictionary[tuple[int, ...], _Followed[Tag]]()
        self._next_sweep = _FIRST_SWEEP

    def follow(
        self, x: torch.Tensor, size: int, tag: Tag, ignored: int | None, of_zeros: bool
    ) -> torch.Tensor:
        """What the op must take in place of `x`, which it uses for a dimension of `size`."""
        if len(self._followed) >= self._next_sweep:
            with self._lock:
                self._sweep()
        followed = _Followed(tag, _pass_through(x), ignored, of_zeros)
        self._followed.append(followed)
        self._by_source[xla.creation_order(x), xla.node_of(x), size] = followed
        return followed.operand

    def followed_already(self, x: torch.Tensor, size: int) -> torch.Tensor:
        """What `follow` last gave for the same arguments, if we still hold it, or else `x`."""
        followed = self._by_source.get((xla.creation_order(x), xla.node_of(x), size))
        return followed.operand if followed and xla.node_of(followed.operand) else x

    @contextlib.contextmanager
    def joining(self, tensors: Sequence[torch.Tensor]) -> Iterator[Table[Tag] | None]:
        """Gives the table, if any, that the block must compute together with `tensors`."""
        with self._lock:
            roots = list(map(xla.node_of, xla.pending(list(tensors)))) if self._followed else []
            used = _in_graph(roots, list(self._followed))
            # They are kept, as a later execution may compute the same nodes again.
            others = {f for f in list(self._followed) if not f.is_wanted}.difference(used)
            if others and any(roots):
                self._sweep()
            for followed in used:
                followed.is_wanted = False
            yield _table(used)

    @contextlib.contextmanager
    def joining_step(self) -> Iterator[list[Finding[Tag]]]:
        """For a block that computes all live tensors. Gives what could wait no longer."""
        with self._lock:
            # So many executions later, these have finished.
            overdue = self._take(_MAX_UNREAD // 2 * (len(self._unread) >= _MAX_UNREAD))
            findings = _read(overdue)
            table = _table(self._take_wanted())
            yield findings
            if table:
                self._unread.append(table)

    def expect(self, table: Table[Tag], *, has_waited: bool) -> None:
        """Keep a table that is being computed, for the next read-back."""
        self._unread.append(table._replace(oldest=-1) if has_waited else table)

    def finished_before(self, tensors: Sequence[torch.Tensor]) -> list[Finding[Tag]]:
        """The findings that take no wait, now that `tensors` have been read back."""
        if not self._unread:
            return []
        newest = max(map(xla.creation_order, tensors))
        with self._lock:
            tables = list(self._unread)
            has_run = [not x for x in xla.are_pending([table.rows for table in tables])]
            counts = [i + 1 for i, t in enumerate(tables) if has_run[i] and t.oldest <= newest]
            finished = self._take(max(counts, default=0))
        # If an execution has failed, the program hears of it from its own results.
        with contextlib.suppress(RuntimeError):
            return _read(finished)
        return []

    def _take(self, count: int) -> list[Table[Tag]]:
        return [self._unread.popleft() for _ in range(count)]

    def _sweep(self) -> None:
        """Let go of the operands of results that the program has dropped."""
        for followed in self._take_wanted():
            followed.is_wanted = True
            self._followed.append(followed)

    def _take_wanted(self) -> list[_Followed[Tag]]:
        """Stop following every operand, and give those that a tensor of the program needs."""
        taken = [self._followed.popleft() for _ in range(len(self._followed))]
        if not taken:
            return []
        live = nodes.unsynced(self._device)
        ours = {xla.creation_order(f.operand) for f in taken}
        pairs = zip(live.ids.tolist(), live.nodes.tolist(), strict=True)
        wanted = _in_graph([node for number, node in pairs if number not in ours], taken)
        self._next_sweep = _FIRST_SWEEP + 2 * len(wanted)
        return wanted


def _in_graph(roots: list[int], candidates: list[_Followed[Tag]]) -> list[_Followed[Tag]]:
    """Those whose nodes the `roots` need, in the graph's own order."""
    if not (roots := list(filter(None, roots))):
        return []
    # An operand has no node once torch_xla has computed or cleared it behind our back.
    by_node = {node: f for f in candidates if (node := xla.node_of(f.operand))}
    if not by_node:
        return []
    # In post-order, all that the roots need comes before the last of them.
    graph, ends = nodes.post_order(np.array([*roots, *by_node])).tolist(), set(roots)
    while graph[-1] not in ends:
        graph.pop()
    return [by_node[node] for node in graph if node in by_node]


def _table(used: list[_Followed[Tag]]) -> Table[Tag] | None:
    if not used:
        return None
    with xla.lazily():
        rows = _tabulate(
            *(
                _span_of_zeros(f.operand) if f.of_zeros else _span(f.operand, f.ignored)
                for f in used
            )
        )
    return Table(rows, [f.tag for f in used], min(xla.creation_order(f.operand) for f in used))


def _read(tables: list[Table[Tag]]) -> list[Finding[Tag]]:
    if not tables:
        return []
    # That of an execution which could not start has no buffer.
    are_pending = xla.are_pending([table.rows for table in tables])
    tables = [
        table for table, is_pending in zip(tables, are_pending, strict=True) if not is_pending
    ]
    on_host = xla.to_host(OwnRead(table.rows for table in tables))
    return [f for table, rows in zip(tables, on_host, strict=True) for f in table.findings(rows)]
