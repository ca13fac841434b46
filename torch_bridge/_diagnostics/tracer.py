"""Showing an observer every op of a program, forward and backward, with its site."""

import abc
import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any, Self

import torch

from torch_bridge._diagnostics.call import Call, spread
from torch_bridge._diagnostics.sites import Locator, Place, Site
from torch_bridge._dispatch.fix import FIXES
from torch_bridge._dispatch.kernels import ruled
from torch_bridge._dispatch.rules import installed
from torch_bridge._dispatch.schema import by_position
from torch_bridge._dispatch.stacks import Height
from torch_bridge._runtime import targets, xla
from torch_bridge._runtime.dispatcher import (
    OpOverload,
    TorchDispatchMode,
    backward_keeps_graph,
    dispatch_modes,
    is_tracing_without_data,
    name_of,
    overload_of,
    without_dispatch_modes,
)

_AFTER_IN_PLACE_OP = torch.ops.aten._propagate_xla_data.default


class Tracer(TorchDispatchMode, abc.ABC):
    """Passes the ops of this thread to `observe`, while it is entered."""

    def __init__(self, *, on_xla: bool) -> None:
        super().__init__()
        self.sites: list[Site] = []
        self.places: list[Place] = []
        self.met_scan = False
        self._on_xla = on_xla
        self._numbers: dict[tuple[Any, ...], int] = {}
        # The latest op that computed something: its site, itself and its first operand's id.
        self._latest: tuple[int, OpOverload, int] | None = None

    @abc.abstractmethod
    def observe(self, call: Call, site: int, run: Callable[[], Any]) -> Any:
        """Give the result of `run()`, which computes `call`. `site` is an index into `sites`."""

    def ignores(self, op: OpOverload) -> bool:
        """Whether `op` can run unobserved, which is faster."""
        return False

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            if self._on_xla:
                xla.torch_xla()  # which registers the kernels
                stack.enter_context(
                    ruled(xla.ops_with_own_autograd(), "AutogradXLA", _whole, Height.BENEATH_FIXES)
                )
                stack.enter_context(ruled(_ops_of_libraries(), "XLA", _bound, Height.ABOVE_FIXES))
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            self._locator = Locator()
            super().__enter__()
            self._undo = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        with self._undo:
            super().__exit__(*exception)

    @torch.compiler.disable
    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_tracing_without_data():
            return op(*args, **kwargs)
        if op is _AFTER_IN_PLACE_OP:
            self._rename_as_in_place(args[0])
            return op(*args)
        if self.ignores(op):
            if self._locator.has_new_nodes():
                self._locator.locate(op)
            return op(*args, **kwargs)
        place = self._locator.locate(op)
        if self._locator.inside_scan:
            self.met_scan = True
            return op(*args, **kwargs)
        site = self._number(op, place)
        if args and not _maintains_views(op):
            first = args[0][0] if type(args[0]) is list and args[0] else args[0]
            self._latest = site, op, id(first)
        return self.observe(Call(op, args, kwargs), site, lambda: op(*args, **kwargs))

    def observe_whole(self, call: Call, run: Callable[[], Any]) -> Any:
        """Observe an op above autograd, as one op, whatever torch_xla makes of it."""
        place = self._locator.locate(call.op)
        if self._locator.inside_scan:
            return run()
        with without_dispatch_modes():
            result = self.observe(call, self._number(call.op, place), run)
        self._locator.claim_nodes(place)
        node = spread([result])[0].grad_fn
        if node is not None and "torch_xla" in node.name():
            site = self._number(call.op, place._replace(backward=True))
            node.register_hook(functools.partial(self._observe_gradient, [call], site))
        return result

    def _observe_gradient(
        self, held: list[Call], site: int, gradients: tuple[Any, ...], cotangents: tuple[Any, ...]
    ) -> None:
        # Let go of the arguments when autograd does, or the next sync would have to compute them.
        call = held[0] if backward_keeps_graph() else held.pop()
        if self in dispatch_modes() and cotangents[0] is not None:
            with without_dispatch_modes():
                self.observe(call._replace(cotangent=cotangents[0]), site, lambda: gradients)

    def _number(self, op: OpOverload, place: Place) -> int:
        # The calling instruction tells `x.mul_(y)` from an `x * y` of the same place.
        caller = sys._getframe(2)
        while caller.f_back and caller.f_globals.get("__package__") == targets.DYNAMO:
            caller = caller.f_back
        key = (op, place, id(caller.f_code), caller.f_lasti)
        number = self._numbers.setdefault(key, len(self.sites))
        if number == len(self.sites):
            self.sites.append(Site(str(op), place.module, place.source, place.backward))
            self.places.append(place)
        return number

    def _rename_as_in_place(self, target: torch.Tensor) -> None:
        """torch_xla runs `mul_` as `mul`, and only then says which tensor was written."""
        if self._latest is not None and self._latest[2] == id(target):
            site, op, _ = self._latest
            if self.sites[site].op != (name := _in_place_name(op)):
                self.sites[site] = dataclasses.replace(self.sites[site], op=name)
        self._latest = None


@functools.cache
def _maintains_views(op: OpOverload) -> bool:
    return torch.Tag.view_copy in op.tags or name_of(op).endswith("_scatter")


@functools.cache
def _in_place_name(op: OpOverload) -> str:
    in_place = getattr(getattr(torch.ops, op.namespace), f"{name_of(op)}_", None)
    return str(getattr(in_place, overload_of(op), op))


def _ops_of_libraries() -> set[OpOverload]:
    bindings = (binding for name in tuple(installed) for binding in FIXES[name].bindings)
    return {b.op for b in bindings if b.key == "XLA" and b.op.namespace != "aten"}


def _bound(op: OpOverload, stock: Callable[..., Any], *values: Any) -> Any:
    """The fix of custom ops calls the kernel of a library's op directly, past every mode."""
    return _shown(op, values, functools.partial(stock, *values))


def _whole(op: OpOverload, stock: Callable[..., Any], keys: Any, *values: Any) -> Any:
    """Brings tracers the ops that torch_xla takes apart, or computes, before a mode sees them."""
    if not any(isinstance(mode, Tracer) for mode in dispatch_modes()):
        return stock(keys, *values)
    run = functools.partial(stock, keys.remove(torch.DispatchKey.Python), *values)
    return _shown(op, values, run)


def _shown(op: OpOverload, values: tuple[Any, ...], run: Callable[[], Any]) -> Any:
    tracers = [mode for mode in dispatch_modes() if isinstance(mode, Tracer)]
    if not tracers:
        return run()
    call = by_position(op, lambda *args, **kwargs: Call(op, args, kwargs))(*values)
    return tracers[-1].observe_whole(call, run)
