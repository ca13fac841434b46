"""How the graph of a read-back changes from one turn of a loop to the next.

It reads nodes, so its callers must know the build, and hold the device's lock.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from torch_bridge._graph.wiring import upload_kind
from torch_bridge._runtime import nodes, xla

Tensors = Sequence[torch.Tensor]


class _Sizes(NamedTuple):
    """The nodes that a read-back needs, and those that all live tensors need."""

    read: int
    live: int


@dataclasses.dataclass
class Reads:
    """The read-backs that one loop makes at one point of its body.

    Attributes:
        count: How many there have been.
        takes_pieces: Whether the last needed one of the pieces that a computed tensor was cut into
            beforehand, as in `for row in table`, and each such piece costs a compile.
        took_pieces: Whether a step has been ended for that, after which compiles tell nothing.
    """

    count: int = 0
    takes_pieces: bool = False
    took_pieces: bool = False
    # At each read-back whose graph was the largest so far, for having gained new nodes.
    _peaks: list[_Sizes] = dataclasses.field(default_factory=list)
    _newest: int = 0
    _compiles: int = 0

    @property
    def growths(self) -> int:
        return len(self._peaks[1:])

    def measure(self, pending: Tensors) -> None:
        graph, live = _graph_of(pending), nodes.unsynced(pending[0].device)
        self._note_size(len(graph), live.nodes)
        self._note_pieces(graph, live)

    def forget_growth(self) -> None:
        self._peaks.clear()

    def _note_size(self, read: int, roots: nodes.Addresses) -> None:
        is_peak = not self._peaks or read > self._peaks[-1].read
        if not (is_peak or self.growths):
            return
        sizes = _Sizes(read, len(nodes.post_order(roots)))
        first, last = (self._peaks[0], self._peaks[-1]) if self._peaks else (sizes, sizes)
        if not is_peak:
            if sizes.live <= first.live:  # the larger graph was dropped, not built upon
                self._peaks = [last]
        elif self._peaks and sizes.live - last.live >= read - last.read:
            self._peaks.append(sizes)
        else:  # it reads further into what was there before, as a loop over gradients does
            self._peaks = [sizes]

    def _note_pieces(self, graph: nodes.Addresses, live: nodes.Unsynced) -> None:
        sources = nodes.sole_sources(live.nodes)
        is_piece = (sources != live.nodes) & (nodes.kinds(sources) == upload_kind())
        is_piece &= live.ids <= self._newest
        self._newest = int(live.ids.max(initial=0))
        compiles, self._compiles = self._compiles, xla.compile_count()
        pieces, sources, has_more = live.nodes[is_piece], sources[is_piece], False
        if len(pieces) > 1:
            read = sources[np.isin(pieces, graph)]
            has_more = int(np.isin(sources, read).sum()) > len(set(read))
        self.takes_pieces = bool(has_more and (self.took_pieces or compiles != self._compiles))


def has_input_before(tensor_id: int, pending: Tensors) -> bool:
    """Whether the graph reads the buffer of a tensor that is older than the one with this id."""
    graph = _graph_of(pending)
    owners = nodes.owners_of_uploads(graph[nodes.kinds(graph) == upload_kind()])
    return bool(np.any((owners >= 0) & (owners < tensor_id)))


def _graph_of(pending: Tensors) -> nodes.Addresses:
    return nodes.post_order(np.array([node for x in pending if (node := xla.node_of(x))]))
