"""Where in the user's model and code an op runs."""

import dataclasses
import sys
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from torch_bridge._runtime.dispatcher import (
    autograd_number_of,
    current_autograd_node,
    next_autograd_number,
    run_backward,
)

_NOT_THE_USERS = ("torch.", "torch_xla.", "torch_bridge._", "contextlib.")
_BACKWARD_ENTRY = run_backward.__code__
# It traces its body on tensors that hold no data, which can be neither read nor watched.
_SCAN = "torch_xla.experimental.scan"
_REMEMBERED_NODES = 2**17


@dataclasses.dataclass(frozen=True)
class Site:
    """An op, and where it ran. A backward op has the place of the forward op that it serves.

    Attributes:
        op: The overload, such as "aten.log.default".
        module: The name in `named_modules()`: "" for the model itself, None outside any module.
        source: "file:line" of the innermost caller outside torch.
        backward: Whether the op ran in a backward pass.
    """

    op: str
    module: str | None
    source: str | None
    backward: bool

    def __str__(self) -> str:
        module = f" in {self.module}" if self.module else ""
        source = f" at {self.source}" if self.source else ""
        return f"{self.op}{' (backward)' * self.backward}{module}{source}"


class Place(NamedTuple):
    """What the stack and the autograd graph say about the op that is running."""

    module: str | None = None
    source: str | None = None
    backward: bool = False
    # The op itself in a forward pass; in a backward pass, the op that is being differentiated.
    forward_op: object = None


class Locator:
    """Finds places by reading the stack, so that the model needs no hooks.

    The backward pass must run on the thread of the forward pass: autograd numbers its nodes per
    thread, and those numbers lead from a node back to the op that made it.
    """

    def __init__(self) -> None:
        self._paths = WeakIdKeyDictionary()
        # By id, as code is slow to hash: whether it is the user's, a module's, a scan's.
        self._roles: dict[int, tuple[CodeType, bool, bool, bool]] = {}
        self._origins = [Place()] * _REMEMBERED_NODES  # a ring, so that it never grows
        self._first_node = self._next_node = next_autograd_number()
        self._previous = Place()
        self.inside_scan = False  # as of the latest `locate`

    def has_new_nodes(self) -> bool:
        return next_autograd_number() != self._next_node

    def locate(self, op: object) -> Place:
        """The place of `op`, which is about to run. Autograd has just made its node, if any."""
        node: Any = current_autograd_node()
        module, source = self._read_stack(stop_at=_BACKWARD_ENTRY if node else None)
        if node is None or module is not None:  # a checkpoint runs modules inside a backward pass
            place = Place(module, source, False, op)
        else:
            origin = self._origin(autograd_number_of(node))
            source = source or origin.source or self._read_stack(stop_at=None)[1]
            place = Place(origin.module, source, True, origin.forward_op)
        # Older nodes were made after the previous op ran, as for a write to a view.
        self.claim_nodes(self._previous, leave=1)
        self.claim_nodes(place)
        self._previous = place
        return place

    def claim_nodes(self, place: Place, leave: int = 0) -> None:
        """Make `place` the origin of the nodes that have none yet, but for the last `leave`."""
        for number in range(self._next_node, next_autograd_number() - leave):
            self._origins[number % _REMEMBERED_NODES] = place
            self._next_node = number + 1

    def _origin(self, number: int) -> Place:
        oldest = max(self._first_node, self._next_node - _REMEMBERED_NODES)
        known = oldest <= number < self._next_node
        return self._origins[number % _REMEMBERED_NODES] if known else Place()

    def _read_stack(self, stop_at: CodeType | None) -> tuple[str | None, str | None]:
        source, methods, self.inside_scan = None, [], False
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and (code := frame.f_code) is not stop_at:
            _, is_source, is_method, is_scan = self._roles.get(id(code)) or self._learn(frame)
            self.inside_scan |= is_scan
            if is_source and source is None:
                source = f"{code.co_filename}:{frame.f_lineno}"
            if is_method:
                methods.append(frame)
            frame = frame.f_back
        return self._path(methods), source

    def _learn(self, frame: FrameType) -> tuple[CodeType, bool, bool, bool]:
        code = frame.f_code
        is_method = code.co_varnames[:1] == ("self",) and _module_of(frame) is not None
        is_scan = frame.f_globals.get("__name__") == _SCAN
        self._roles[id(code)] = code, is_users(frame), is_method, is_scan
        return self._roles[id(code)]

    def _path(self, methods: list[FrameType]) -> str | None:
        """The path of the innermost module that is part of the outermost."""
        model = _module_of(methods[-1]) if methods else None
        if model is None:
            return None
        if model not in self._paths:
            for path, module in model.named_modules():
                self._paths[module] = path
        modules = (module for module in map(_module_of, methods) if module is not None)
        return next(path for path in map(self._paths.get, modules) if path is not None)


def is_users(frame: FrameType) -> bool:
    """Whether `frame` is outside torch and this package. A library of models counts."""
    return not f"{frame.f_globals.get('__name__')}.".startswith(_NOT_THE_USERS)


def _module_of(frame: FrameType) -> torch.nn.Module | None:
    owner = frame.f_locals.get("self")
    # A module that is still in `__init__` may have no table of children yet.
    return owner if isinstance(owner, torch.nn.Module) and "_modules" in vars(owner) else None
