"""A private copy of a program on another device, so that running it changes nothing.

`copy.deepcopy` does the copying. A search first fills in its memo: each tensor maps to a copy on
the device, and whatever leads to no tensor, such as a lock or a file, maps to itself. Functions
are not copied. Their variables, such as the model in `lambda x: model(x)`, are rebound for the run.
"""

import collections
import contextlib
import copy
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torch_bridge._runtime import state

# How many functions and plain objects in a row are searched for tensors.
_REACH = 4
_MUTABLE = (dict, list, set, collections.deque)
_WRAPPERS = (tuple, functools.partial, types.MethodType)
# A name, its value and its setter.
_Variable = tuple[str, Any, Callable[[Any], None]]


class Relocation:
    """Copies values with their tensors on `device`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._memo: dict[int, Any] = {}
        self._seen: dict[int, Any] = {}  # holding a value keeps its id its own
        self._unfilled: list[tuple[Callable[[Any, Any], None], dict[Any, Any]]] = []
        self._variables: list[list[_Variable]] = []
        # Every tensor that was copied, with the name that the user knows it by.
        self.tensors: list[tuple[str, torch.Tensor]] = []
        self.modules: list[tuple[str, torch.nn.Module]] = []  # the originals

    @contextlib.contextmanager
    def copies(self, fn: Any, args: Any, kwargs: Any) -> Iterator[Any]:
        """Copies of the three, which are good until the block ends."""
        self._search(fn, "", _REACH, private=False)
        self._search(args, "args", _REACH, private=True)
        self._search(kwargs, "kwargs", _REACH, private=True)
        for assign, members in self._unfilled:
            for key, old in members.items():
                new = copy.deepcopy(old, self._memo)
                # Such as an optimizer's state before its first step.
                assign(key, copy.copy(old) if new is old and isinstance(old, _MUTABLE) else new)
        with contextlib.ExitStack() as restore:
            for variables in self._variables:
                copies = [copy.deepcopy(old, self._memo) for _, old, _ in variables]
                if any(new is not old for new, (_, old, _) in zip(copies, variables, strict=True)):
                    for new, (_, old, rebind) in zip(copies, variables, strict=True):
                        restore.callback(rebind, old)  # the run may assign any of them
                        rebind(new)
            yield copy.deepcopy((fn, args, kwargs), self._memo)

    def _search(self, value: Any, name: str, reach: int, private: bool) -> bool:
        """Whether `value` is to be copied.

        A run may fill an empty cache, so the containers of inputs and models are `private`: always
        copied. Those of closures and globals, such as a log, are shared unless they hold a tensor.
        """
        key = id(value)
        if key not in self._seen:
            self._seen[key] = self._memo[key] = value
            self._decide(value, name, reach, private)
        return key not in self._memo or self._memo[key] is not value

    def _decide(self, value: Any, name: str, reach: int, private: bool) -> None:
        key = id(value)
        if isinstance(value, torch.Tensor):
            self._memo[key] = self._tensor(value, name)
        elif isinstance(value, torch.Generator):
            self._memo[key] = value.clone_state()
        elif isinstance(value, torch.jit.ScriptModule):
            self._memo[key] = clone = copy.deepcopy(value)  # it copies itself, and ignores a memo
            for path, tensor in value.state_dict(keep_vars=True).items():
                *owner, member = path.split(".")
                moved = self._tensor(tensor, f"{name}.{path}".lstrip("."))
                setattr(functools.reduce(getattr, owner, clone), member, moved)
        elif isinstance(value, torch.nn.Module):
            self.modules.append((name, value))
            self._copy_by_attribute(value)
            # Parameters and children come first, so that they get the names of a `state_dict`.
            for member, part in (state.own_members(value) | vars(value)).items():
                self._search(part, f"{name}.{member}".lstrip("."), _REACH, private=True)
        elif isinstance(value, _MUTABLE + _WRAPPERS):
            copied = [self._search(x, name + step, reach, private) for step, x in _items(value)]
            if any(copied) or (private and isinstance(value, _MUTABLE)):
                del self._memo[key]
                if isinstance(value, dict) and hasattr(type(value), "__getattr__"):
                    self._memo[key] = copy.copy(value)  # it may take `__deepcopy__` for a key
                    self._unfilled.append((self._memo[key].__setitem__, value))
        elif isinstance(value, types.BuiltinMethodType) and torch.is_tensor(value.__self__):
            self._search(value.__self__, name, reach, private)
            self._memo[key] = getattr(self._memo[id(value.__self__)], value.__name__)
        elif reach and isinstance(value, types.FunctionType):
            self._variables.append(variables := list(_variables(value)))
            for variable, part, _ in variables:
                self._search(part, variable, reach - 1, private=False)
        elif reach and not isinstance(value, type | types.ModuleType):
            # An object that is not plain may own a resource, so only a tensor is reason to copy it.
            private &= _is_plain(value)
            parts = _attributes(value).items()
            copied = [self._search(x, f"{name}.{k}", reach - 1, private) for k, x in parts]
            if any(copied):
                self._copy_by_attribute(value)

    def _copy_by_attribute(self, value: Any) -> None:
        """Unlike `deepcopy`, keep what `__getstate__` leaves out, as an optimizer's does."""
        is_plain = isinstance(value, torch.nn.Module) or _is_plain(value)
        clone = object.__new__(type(value)) if is_plain else copy.copy(value)
        self._memo[id(value)] = clone
        self._unfilled.append((functools.partial(object.__setattr__, clone), _attributes(value)))

    def _tensor(self, tensor: torch.Tensor, name: str) -> torch.Tensor:
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} has no shape yet. Run the lazy module once, then compare.")
        leaf = tensor.detach().to(self._device, copy=True).requires_grad_(tensor.requires_grad)
        if isinstance(tensor, torch.nn.Parameter):
            leaf = torch.nn.Parameter(leaf, tensor.requires_grad)
        self.tensors.append((name, leaf))
        if not tensor.is_leaf:
            return leaf.clone()
        if tensor.grad is not None:
            leaf.grad = tensor.grad.detach().to(self._device, copy=True)
        return leaf


def _items(value: Any) -> list[tuple[str, Any]]:
    """What a container or a wrapper holds, each with the step that its name gains."""
    if isinstance(value, functools.partial):
        return [("", value.func), ("", value.args), ("", value.keywords)]
    if isinstance(value, types.MethodType):
        return [("", value.__self__)]
    if isinstance(value, dict):  # an optimizer's state is keyed by parameter
        items = [(f"[{k!r}]" if isinstance(k, str | int) else "", x) for k, x in value.items()]
        return [("", key) for key in value] + items
    return [(f"[{i}]", item) for i, item in enumerate(value)]


def _attributes(value: Any) -> dict[str, Any]:
    slots = [slot for slot in getattr(type(value), "__slots__", ()) if not slot.startswith("__")]
    filled = {slot: getattr(value, slot) for slot in slots if hasattr(value, slot)}
    return filled | dict(getattr(value, "__dict__", {}))


def _is_plain(value: Any) -> bool:
    return type(value).__new__ is object.__new__ and not hasattr(type(value), "__del__")


def _variables(fn: types.FunctionType) -> Iterator[_Variable]:
    """What `fn` can read: closure, globals and defaults."""
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the variable is not assigned yet
            yield name, cell.cell_contents, functools.partial(setattr, cell, "cell_contents")
    scope = fn.__globals__
    if not f"{scope.get('__name__')}.".startswith(("torch.", "torch_bridge._")):
        for name in filter(scope.__contains__, _names(fn.__code__)):
            yield name, scope[name], functools.partial(scope.__setitem__, name)
    for name in ("__defaults__", "__kwdefaults__"):
        yield "defaults", getattr(fn, name), functools.partial(setattr, fn, name)


def _names(code: types.CodeType) -> list[str]:
    """The global names that `code` and the functions inside it may use."""
    inner = [const for const in code.co_consts if isinstance(const, types.CodeType)]
    return [*code.co_names, *(name for const in inner for name in _names(const))]
