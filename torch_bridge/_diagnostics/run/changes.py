"""What changed between two graphs of one step, and on which line."""

import collections
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Literal, NamedTuple

from torch_bridge._diagnostics.run.graphs import Graph, Node
from torch_bridge._diagnostics.run.lines import Stack, line_of

Kind = Literal["shape", "dtype", "number", "path", "growth", "buffers"]
_OPTION = re.compile(r"(\w+)=(.*?)(?=, \w+=|$)", re.DOTALL)


class Change(NamedTuple):
    """The old and the new value go in the braces of `text`. An empty `line` is autograd's."""

    kind: Kind
    line: str
    text: str
    values: tuple[str, ...] = ()


def distance(old: Graph, new: Graph) -> int:
    """How many ops only one of the two has."""
    return sum(map(len, _unmatched(old.ops, new.ops, _way_and_op)))


def share_a_line(old: Graph, new: Graph) -> bool:
    return not {node.line for node in old.ops}.isdisjoint(node.line for node in new.ops)


def computes_again(old: Graph, new: Graph) -> bool:
    """Whether `new` holds the very nodes of `old`, and then more of the same."""
    held = {(node.address, node.own_hash) for node in old.ops}
    added = [node for node in new.ops if (node.address, node.own_hash) not in held]
    has_most = 2 * (len(new.ops) - len(added)) >= len(old.ops)
    counts = [collections.Counter(map(_way_and_op, graph.ops)) for graph in (old, new)]
    return has_most and any(counts[1][key] > count for key, count in counts[0].items())


def changes(old: Graph, new: Graph) -> list[Change]:
    """The causes, without what only follows from them."""
    inputs, pairs = _pairs(old, new, lambda g: g.inputs), _pairs(old, new, lambda g: g.ops)
    shapes = list(_shapes(old, new, inputs + pairs))
    # A new shape also changes how often a line runs, and which ops it takes.
    path = _other_lines(old, new) or (None if shapes else _other_ops(old, new))
    numbers = list(_numbers(old, new, pairs)) if old.outline == new.outline or not path else []
    found = [*shapes, *filter(None, [path]), *numbers]
    # A backward pass mirrors what its forward pass was given.
    found = [change for change in found if change.line] or found[:1]
    return found or [*filter(None, [_other_results(old, new) or _other_wiring(old, new)])]


def _way_and_op(node: Node) -> Hashable:
    return node.stack, node.op


def _traits(graph: Graph, node: Node) -> Hashable:
    return node.own_hash, node.shape, _operand_shapes(graph, node), _constants(graph, node)


def _operand_shapes(graph: Graph, node: Node) -> tuple[str, ...]:
    return tuple(graph.nodes[index].shape for index in node.operands)


def _constants(graph: Graph, node: Node) -> tuple[tuple[int, str] | None, ...]:
    operands = (graph.nodes[index] for index in node.operands)
    return tuple((x.own_hash, x.options) if x.is_number else None for x in operands)


def _unmatched(
    old: list[Node], new: list[Node], key: Callable[[Node], Hashable]
) -> tuple[list[Node], list[Node]]:
    """The nodes of each that are left when those with equal keys have been paired off."""
    return _beyond(old, map(key, old), map(key, new)), _beyond(new, map(key, new), map(key, old))


def _beyond(nodes: list[Node], keys: Iterable[Hashable], others: Iterable[Hashable]) -> list[Node]:
    spare, left = collections.Counter(others), []
    for node, key in zip(nodes, keys, strict=True):
        spare[key] -= 1
        if spare[key] < 0:
            left.append(node)
    return left


def _pairs(
    old: Graph, new: Graph, nodes_of: Callable[[Graph], list[Node]]
) -> list[tuple[Node, Node]]:
    """Each node that changed, with the old one of the same op and line, earliest first."""
    before, after = ([(n.line, n.op, _traits(g, n)) for n in nodes_of(g)] for g in (old, new))
    gone: dict[Hashable, collections.deque[Node]] = collections.defaultdict(collections.deque)
    for node in _beyond(nodes_of(old), before, after):
        gone[node.line, node.op].append(node)
    came = _beyond(nodes_of(new), after, before)
    pairs = [(gone[n.line, n.op].popleft(), n) for n in came if gone[n.line, n.op]]
    return sorted(pairs, key=lambda pair: new.rank(pair[1]))


def _shapes(old: Graph, new: Graph, pairs: list[tuple[Node, Node]]) -> Iterator[Change]:
    """Where each size first changes. Later ops only take it over, or work one out from it."""
    known: set[tuple[str, str]] = set()
    for a, b in pairs:
        if a.shape != b.shape and _operand_shapes(old, a) == _operand_shapes(new, b):
            sizes = [re.findall(r"\w+", node.shape) for node in (a, b)]
            changed = {pair for pair in zip(*sizes, strict=False) if pair[0] != pair[1]}
            if not known or (not b.is_op and changed - known):
                kind: Kind = "dtype" if sizes[0][1:] == sizes[1][1:] else "shape"
                text = f"`{b.op}` gives {{}}" if b.is_op else "an input is {}"
                yield Change(kind, b.line, text, (a.shape, b.shape))
            known |= {*changed, (a.shape, b.shape)}


def _numbers(old: Graph, new: Graph, pairs: list[tuple[Node, Node]]) -> Iterator[Change]:
    known = set()
    for a, b in pairs:
        if a.shape == b.shape and _operand_shapes(old, a) == _operand_shapes(new, b):
            if b.line not in known:  # one number often reaches several ops
                yield Change("number", b.line, *_number(old, a, new, b))
            known.add(b.line)


def _number(old: Graph, a: Node, new: Graph, b: Node) -> tuple[str, tuple[str, ...]]:
    before, after = (dict(_OPTION.findall(node.options)) for node in (a, b))
    for name, value in after.items():
        if before.get(name, value) != value:
            text = "a constant is {}" if b.op == "Constant" else f"`{b.op}` has {name} {{}}"
            return text, (before[name], value)
    for pair in zip(_constants(old, a), _constants(new, b), strict=True):
        if pair[0] != pair[1]:
            values = (x[1].removeprefix("value=") if x else "an operand" for x in pair)
            return f"`{b.op}` takes {{}}", tuple(values)
    return f"`{b.op}` has another option", ()


def _other_lines(old: Graph, new: Graph) -> Change | None:
    """The line at which one graph took a turn that the other did not."""
    if old.outline == new.outline:
        return None
    came, gone = _first_turn(new, old), _first_turn(old, new)
    if came and gone and came[:-1] == gone[:-1]:
        # In a fixed order, so that a step that goes back and forth has one cause.
        first, second = map(line_of, sorted([came, gone]))
        return Change("path", first, f"some steps run this line, and others {second}")
    turn = came or gone
    return Change("path", line_of(turn), "only some steps run this line") if turn else None


def _first_turn(graph: Graph, other: Graph) -> Stack:
    """The outermost call that leads to the earliest op of `graph` on a way that `other` lacks."""
    ways = {stack[:n] for stack in {x.stack for x in other.ops} for n in range(len(stack) + 1)}
    if not (strangers := [node for node in graph.ops if node.stack and node.stack not in ways]):
        return ()
    stack = min(strangers, key=graph.rank).stack
    return next(stack[:n] for n in range(1, len(stack) + 1) if stack[:n] not in ways)


def _other_ops(old: Graph, new: Graph) -> Change | None:
    gone, came = _unmatched(old.ops, new.ops, lambda node: (node.line, node.op))
    earliest = [min(ns, key=g.rank) for g, ns in ((new, came), (old, gone)) if ns]
    if not earliest:
        return None
    line = min(earliest, key=lambda node: not node.stack).line
    ops = [[node.op for node in graph.ops if node.line == line] for graph in (old, new)]
    only = [[op for op in ops[side] if op not in ops[1 - side]] for side in (0, 1)]
    if all(only):
        return Change("path", line, "it runs {}", tuple(f"`{names[0]}`" for names in only))
    return Change("path", line, "it adds {} ops", tuple(str(len(each)) for each in ops))


def _other_results(old: Graph, new: Graph) -> Change | None:
    gone, came = _unmatched(old.results, new.results, lambda node: (node.line, node.op))
    if not (nodes := came + gone):
        return None
    return Change("path", nodes[0].line, "only some steps keep its result")


def _other_wiring(old: Graph, new: Graph) -> Change | None:
    for a, b in zip(old.ops, new.ops, strict=False):
        if (a.op, a.operands) != (b.op, b.operands):
            return Change("path", b.line, f"`{b.op}` takes other operands, or two become equal")
    return None
