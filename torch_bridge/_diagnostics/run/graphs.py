"""A record of a lazy graph that outlasts its nodes."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from torch_bridge._diagnostics.run.lines import Stack, line_of, programs_part
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._graph.wiring import upload_kind
from torch_bridge._runtime import nodes, state, xla

_INPUT = "device_data"
_TEXT = re.compile(
    r".*?\w+::(?P<op>[\w.]+).*?xla_shape=(?P<shape>.*?), dynamic_dims: \(.*?\)(?P<options>.*)",
    re.DOTALL,
)
_LAYOUT = re.compile(r"\{[^}]*\}|/\*.*?\*/")
_OVERLOAD = re.compile(r"(?<=[a-z\d])_(default|[A-Z]\w*)$")
_MARKER = "wired_"


class Node(NamedTuple):
    op: str
    shape: str
    options: str
    own_hash: int
    # Indices in the graph. Inputs that share a buffer are one.
    operands: tuple[int, ...]
    # Empty for the ops that autograd runs.
    stack: Stack
    address: int

    @property
    def line(self) -> str:
        return line_of(self.stack)

    @property
    def is_op(self) -> bool:
        return self.op != _INPUT and not self.is_number

    @property
    def is_number(self) -> bool:
        """torch_xla makes constants of 0 and 1. A larger constant is the op `arange`, or such."""
        return self.op == "Constant" and self.shape.endswith("[]")


class Graph:
    """The nodes of a graph, each after its operands, without the marker of `graph_identity`."""

    def __init__(self, pending: "Pending") -> None:
        found = pending.nodes
        operands = np.split(pending.operands, pending.counts.cumsum())
        self.nodes = [
            Node(*_parsed(text), own_hash, tuple(used.tolist()), _programs_part(stack), address)
            for text, own_hash, used, stack, address in zip(
                nodes.texts_of(found),
                pending.hashes.tolist(),
                operands[:-1],
                nodes.stacks_of(found),
                found.tolist(),
                strict=True,
            )
        ]
        self.ops = [n for n in self.nodes if n.is_op and not n.op.startswith(_MARKER)]
        results = (self.nodes[index] for index in operands[-1])
        self.results = [node for node in results if not node.op.startswith(_MARKER)]
        used = {index for node in self.ops for index in node.operands}
        self.inputs = [n for i, n in enumerate(self.nodes) if n.op == _INPUT and i in used]
        self.array_count = sum(not node.shape.endswith("[]") for node in self.inputs)
        # Equal for graphs that differ in nothing but shapes, numbers and wiring.
        self.outline = hash(tuple((node.op, node.line) for node in self.ops))

    @functools.cached_property
    def _heights(self) -> dict[int, int]:
        heights = [0] * len(self.nodes)
        for index in reversed(range(len(self.nodes))):
            for operand in self.nodes[index].operands:
                heights[operand] = max(heights[operand], heights[index] + 1)
        return {node.address: height for node, height in zip(self.nodes, heights, strict=True)}

    def rank(self, node: Node) -> tuple[bool, int]:
        """Sorts the ops of a program roughly as it ran them, which nodes do not record."""
        return not node.stack, -self._heights[node.address]


class Pending:
    """A graph that is about to run. It can be read only until then, and under its device's lock."""

    def __init__(self, roots: nodes.Addresses) -> None:
        self.nodes = nodes.post_order(roots)
        self.counts, used = nodes.edges(self.nodes, roots)
        [uploads] = (nodes.kinds(self.nodes) == upload_kind()).nonzero()
        buffers = nodes.buffers_of(self.nodes[uploads])
        _, first, which = np.unique(buffers, return_index=True, return_inverse=True)
        merged = np.arange(len(self.nodes))
        merged[uploads] = uploads[first[which]]
        self.operands, self.hashes = merged[used], nodes.own_hashes(self.nodes)
        self.digest = hash(np.concatenate([self.hashes, self.counts, self.operands]).tobytes())


def roots_of_step(device: torch.device) -> nodes.Addresses:
    """The nodes that `sync()` would compute."""
    live = nodes.unsynced(device)
    return live.nodes[live.is_cloned | (nodes.kinds(live.nodes) != upload_kind())]


def roots_of(tensors: Sequence[torch.Tensor]) -> nodes.Addresses:
    return np.array([node for x in xla.pending(list(tensors)) if (node := xla.node_of(x))], int)


def plain_on_xla(values: Sequence[object]) -> list[torch.Tensor]:
    tensors = (x for x in values if isinstance(x, torch.Tensor))
    return [x for x in tensors if is_on_xla(x) and not state.has_own_dispatch(x)]


_programs_part = functools.lru_cache(maxsize=2**14)(programs_part)


def _parsed(text: str) -> tuple[str, str, str]:
    """The op, the shape and the options."""
    if not (found := _TEXT.match(text)):
        return text, "", ""
    op, shape, options = found.groups()
    return _OVERLOAD.sub("", op), _LAYOUT.sub("", shape), options[:400].removeprefix(", ")
