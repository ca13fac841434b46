"""Which graphs a process compiled, and why it compiled a step again."""

import collections
import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torch_bridge._diagnostics.run import changes, graphs
from torch_bridge._diagnostics.run.changes import Change
from torch_bridge._diagnostics.run.graphs import Graph, Pending
from torch_bridge._diagnostics.run.lines import current_stack, current_way, line_of
from torch_bridge._dispatch.fix import Kernel
from torch_bridge._dispatch.patching import hooked
from torch_bridge._dispatch.stacks import Height
from torch_bridge._graph.markers import device_locks
from torch_bridge._graph.wiring import upload_kind
from torch_bridge._runtime import nodes, targets, xla
from torch_bridge._runtime.dispatcher import never_compile

BACKWARD = "the backward pass of"
_GRAPHS_OF_A_STEP = 6
_OUTLINES = 32


class _Seen(NamedTuple):
    graph: Graph
    digest: int
    # How many times its device had synced, and the lines that had cut the graph since.
    syncs: int
    cuts: frozenset[str]


@dataclasses.dataclass
class Step:
    """One call in the program that runs a graph: a `sync()`, or a read-back."""

    line: str
    is_sync: bool
    first_syncs: int
    last_syncs: int = 0
    runs: int = 0
    # Whether its first two runs took different numbers of arrays, as when the first makes state.
    started_on_other_inputs: bool = False
    # How often each graph ran, in the order of their first runs.
    digests: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    # How often each line was a cause.
    blamed: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    recent: collections.deque[_Seen] = dataclasses.field(
        default_factory=lambda: collections.deque(maxlen=_GRAPHS_OF_A_STEP)
    )

    @property
    def starts_differently(self) -> bool:
        """Whether its first graph never came back, as one that makes an optimizer's state."""
        return next(iter(self.digests.values())) == 1


class Recompile(NamedTuple):
    step: Step
    run: int
    syncs: int
    changes: list[Change]

    @property
    def is_warm_up(self) -> bool:
        """Whether it was the first compile of another graph after all. Only the end can tell."""
        step, kinds = self.step, {change.kind for change in self.changes}
        is_second = self.run == 2 and step.starts_differently
        if is_second and step.started_on_other_inputs:
            return True
        if kinds.isdisjoint(["path", "buffers"]):
            # A number may have a first value of its own, as a learning rate of 0.
            lines = (change.line for change in self.changes)
            is_once = step.runs > 2 and all(step.blamed[line] == 1 for line in lines)
            return is_second and kinds == {"number"} and is_once
        if is_second:
            return True
        # One line may read several results in each step.
        return not step.is_sync and self.syncs == step.first_syncs < step.last_syncs


@dataclasses.dataclass
class _Device:
    syncs: int = 0
    cuts: frozenset[str] = frozenset()
    steps: dict[Hashable, Step] = dataclasses.field(default_factory=dict)
    by_outline: dict[int, Graph] = dataclasses.field(default_factory=dict)


class _Thread(threading.local):
    graphs_run = 0
    # The lines of the latest backward passes, and whether a `sync()` has followed them.
    backward: tuple[str, ...] = ()
    has_synced = False


class Compiles(contextlib.ExitStack):
    """Looks at each graph just before it runs, and adds nothing to it, until it is closed."""

    def __init__(self) -> None:
        super().__init__()
        self.can_explain = nodes.is_known_build()
        self.thread = _Thread()
        self._recompiles: list[Recompile] = []
        self._devices: dict[int, _Device] = collections.defaultdict(_Device)
        self._lock = threading.Lock()
        self._count, self._counter = 0, xla.compile_count()
        self._started = self._finished = 0
        if self.can_explain:
            self.enter_context(nodes.keeping_stacks())
        hooks: dict[Callable[..., Any], Sequence[str]] = {
            self._compute_all: [targets.STEP_MARKER, targets.COMPUTE_LIVE],
            self._compute_some: [targets.COMPUTE, targets.TO_HOST, targets.COMPILE_AHEAD],
            self._backward: [targets.RUN_BACKWARD],
            # A module's stacks would enter the hash of each graph that calls it.
            _lower: targets.LOWERINGS,
        }
        for hook, names in hooks.items():
            for name in names:
                self.enter_context(hooked(name, hook, Height.BENEATH_FIXES))

    def count(self) -> int:
        with self._lock:
            before, self._counter = self._counter, xla.compile_count()
            # It falls if the program clears torch_xla's counters.
            self._count += self._counter - before if self._counter >= before else self._counter
            return self._count

    def recompiles(self) -> list[Recompile]:
        return [recompile for recompile in self._recompiles if not recompile.is_warm_up]

    def _backward(self, stock: Kernel, *args: Any, **kwargs: Any) -> Any:
        thread = self.thread
        earlier = () if thread.has_synced else thread.backward
        lines = filter(None, [*earlier, line_of(current_stack())])
        thread.backward, thread.has_synced = tuple(dict.fromkeys(lines)), False
        return stock(*args, **kwargs)

    def _compute_all(self, stock: Kernel, device: str = "", *args: Any, **kwargs: Any) -> Any:
        named = xla.device_named(device)
        with self._watching(named, functools.partial(graphs.roots_of_step, named), is_sync=True):
            result = stock(device, *args, **kwargs)
        state = self._devices[named.index]
        state.syncs, state.cuts, self.thread.has_synced = state.syncs + 1, frozenset(), True
        return result

    def _compute_some(self, stock: Kernel, tensors: Sequence[Any], *args: Any, **kw: Any) -> Any:
        if not (on_xla := graphs.plain_on_xla(tensors)):
            return stock(tensors, *args, **kw)
        roots = functools.partial(graphs.roots_of, on_xla)
        with self._watching(on_xla[0].device, roots, is_sync=False):
            return stock(tensors, *args, **kw)

    @contextlib.contextmanager
    def _watching(
        self, device: torch.device, find_roots: Callable[[], nodes.Addresses], *, is_sync: bool
    ) -> Iterator[None]:
        state, before, recompile, is_new = self._devices[device.index], self.count(), None, False
        self.can_explain = self.can_explain and upload_kind() is not None
        with device_locks[device.index]:
            if self.can_explain and len(roots := find_roots()):
                self.thread.graphs_run += 1
                step = _step_here(state, is_sync)
                pending = Pending(roots)
                is_new = pending.digest not in step.digests
                if found := self._note(state, step, pending):
                    recompile = Recompile(step, step.runs, state.syncs, found)
        with self._lock:
            is_alone = self._started == self._finished
            self._started += 1
            ticket = self._started
        try:
            yield
        finally:
            with self._lock:
                self._finished += 1
        # The count is that of all threads, so it says little of a graph that we have seen.
        is_sure = is_new or (is_alone and ticket == self._started)
        if self.count() > before and recompile and is_sure:
            self._recompiles.append(recompile)
            recompile.step.blamed.update({change.line for change in recompile.changes})

    def _note(self, state: _Device, step: Step, pending: Pending) -> list[Change]:
        """Record a run of `step`, and say why, if it now compiles, it does so again."""
        step.runs, step.last_syncs = step.runs + 1, state.syncs
        step.digests[pending.digest] += 1
        cuts = state.cuts
        if not step.is_sync:
            state.cuts |= {step.line}
        same_ops = [Change("buffers", step.line, "the graph has the same ops")]
        if step.digests[pending.digest] > 1:
            return same_ops
        new = _Seen(Graph(pending), pending.digest, state.syncs, cuts)
        twin = state.by_outline.pop(new.graph.outline, None)
        found = _causes(step, new, twin)
        if step.runs == 2:
            first = step.recent[0].graph
            step.started_on_other_inputs = new.graph.array_count != first.array_count
        step.recent.append(new)
        state.by_outline[new.graph.outline] = new.graph
        if len(state.by_outline) > _OUTLINES:
            del state.by_outline[next(iter(state.by_outline))]
        if found is None:
            return []
        backward = f"{BACKWARD} {' or '.join(self.thread.backward) or step.line}"
        return [change._replace(line=change.line or backward) for change in found] or same_ops


def _step_here(state: _Device, is_sync: bool) -> Step:
    key = current_way(), is_sync
    if key not in state.steps:
        line = line_of(current_stack()) or "an unknown line"
        state.steps[key] = Step(line, is_sync, state.syncs)
    return state.steps[key]


def _causes(step: Step, new: _Seen, twin: Graph | None) -> list[Change] | None:
    """None for a first compile. `twin` is the latest graph, of any step, with the same outline."""
    if not step.recent:
        found = changes.changes(twin, new.graph) if twin and new.graph.ops else []
        return [change for change in found if change.kind != "path"] or None
    last = step.recent[-1]
    if last.syncs == new.syncs and changes.computes_again(last.graph, new.graph):
        sizes = tuple(str(len(seen.graph.ops)) for seen in (last, new))
        text = "with no sync() between them, each read-back repeats the earlier work: {} ops"
        return [Change("growth", step.line, text, sizes)]
    earlier = list(reversed(step.recent))
    if step.starts_differently:
        first = next(iter(step.digests))
        earlier = [seen for seen in earlier if seen.digest != first] or earlier
    twins = (seen for seen in earlier if seen.graph.outline == new.graph.outline)
    old = next(twins, None) or min(earlier, key=lambda x: changes.distance(x.graph, new.graph))
    if not step.is_sync and not changes.share_a_line(old.graph, new.graph):
        return None
    found = changes.changes(old.graph, new.graph)
    if (cut := _cut_between(old, new)) and all(change.kind == "path" for change in found):
        return [Change("path", cut, "only some steps read back here, which cuts their graph")]
    return found


def _cut_between(old: _Seen, new: _Seen) -> str | None:
    """A read-back that came before only one of the graphs, and left it a part of the other."""
    for part, whole in ((new, old), (old, new)):
        lines = [{node.line for node in seen.graph.ops} for seen in (part, whole)]
        if part.cuts - whole.cuts and lines[0] <= lines[1]:
            return min(part.cuts - whole.cuts)
    return None


def _lower(stock: Kernel, *args: Any, **kwargs: Any) -> Any:
    with nodes.leaving_stacks_out():
        return stock(*args, **kwargs)


never_compile(Compiles._compute_all)
never_compile(Compiles._compute_some)
