"""A private copy of a program on another device, so that running it changes nothing."""

import collections
import copy
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torch_bridge._graph.torch_internals import tree_map

# How many functions and plain objects in a row are searched for tensors.
_REACH = 4


class Relocation:
    """Copies values with their tensors on `device`.

    Unlike `copy.deepcopy` it follows closures and globals, as in `lambda x: model(x)`, takes
    tensors that have a history, and shares what cannot be copied, such as a lock or a file.

    A run may fill an empty cache, so the containers of inputs and models are `private`: always
    copied. Those of closures and globals, such as a log, are shared unless they hold a tensor.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copies: dict[int, tuple[Any, Any]] = {}  # holding the original keeps its id its own
        # Every tensor that was copied, with the name that the user knows it by.
        self.tensors: list[tuple[str, torch.Tensor]] = []

    def copy(self, value: Any, name: str, reach: int = _REACH, *, private: bool = False) -> Any:
        if id(value) not in self._copies:
            self._copies[id(value)] = value, value  # what a cycle finds
            self._copies[id(value)] = value, self._make(value, name, reach, private)
        return self._copies[id(value)][1]

    def _make(self, value: Any, name: str, reach: int, private: bool) -> Any:
        match value:
            case torch.Tensor():
                return self._tensor(value, name)
            case torch.Generator():
                return value.clone_state()
            case torch.jit.ScriptModule():
                return copy.deepcopy(value).to(self._device)
            case torch.nn.Module():
                return self._module(value, name)
            case dict():
                return self._dict(value, name, reach, private)
            case list() | tuple():
                return self._sequence(value, name, reach, private)
            case set() | collections.deque() if private:
                return copy.copy(value)
            case types.MethodType():
                owner = self.copy(value.__self__, name, reach)
                return types.MethodType(value.__func__, owner)
            case functools.partial():
                fn, args, kwargs = self.copy((value.func, value.args, value.keywords), name, reach)
                return functools.partial(fn, *args, **kwargs)
            case types.BuiltinMethodType() if isinstance(value.__self__, torch.Tensor):
                return getattr(self.copy(value.__self__, name), value.__name__)
            case types.FunctionType() if reach:
                return self._function(value, reach - 1)
            case type() | types.ModuleType() | types.FunctionType():
                return value
        return self._object(value, name, reach - 1, private) if reach else value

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

    def _module(self, module: torch.nn.Module, name: str) -> torch.nn.Module:
        clone = object.__new__(type(module))
        self._copies[id(module)] = module, clone
        for table in (module._parameters, module._modules):
            for key, member in table.items():
                self.copy(member, f"{name}.{key}".lstrip("."))
        for key, value in vars(module).items():
            vars(clone)[key] = self.copy(value, f"{name}.{key}".lstrip("."), private=True)
        return clone

    def _dict(self, value: dict[Any, Any], name: str, reach: int, private: bool) -> Any:
        keys = [self.copy(key, name, reach) for key in value]
        items = [
            self.copy(item, _item_name(name, key), reach, private=private)
            for key, item in value.items()
        ]
        if not private and _same(keys, value) and _same(items, value.values()):
            return value
        clone = copy.copy(value)
        for (old_key, old_item), key, item in zip(value.items(), keys, items, strict=True):
            if key is not old_key:  # an optimizer's state is keyed by parameter
                del clone[old_key]
            if key is not old_key or item is not old_item:
                clone[key] = item
        return clone

    def _sequence(self, value: Any, name: str, reach: int, private: bool) -> Any:
        items = [
            self.copy(item, f"{name}[{i}]", reach, private=private) for i, item in enumerate(value)
        ]
        if _same(items, value):
            return copy.copy(value) if private and isinstance(value, list) else value
        return getattr(type(value), "_make", type(value))(items)

    def _function(self, fn: types.FunctionType, reach: int) -> Callable[..., Any]:
        code, cells = (
            fn.__code__,
            dict(zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True)),
        )
        closure = [self._cell(cell, name, reach) for name, cell in cells.items()]
        is_torchs = f"{fn.__globals__.get('__name__')}.".startswith(("torch.", "torch_bridge._"))
        names = [] if is_torchs else [name for name in _names(code) if name in fn.__globals__]
        used = {name: self.copy(fn.__globals__[name], name, reach) for name in names}
        defaults = self.copy(fn.__defaults__, "defaults", reach)
        keywords = self.copy(fn.__kwdefaults__, "defaults", reach)
        same_globals = _same(used.values(), map(fn.__globals__.get, used))
        originals = [*cells.values(), fn.__defaults__, fn.__kwdefaults__]
        if same_globals and _same([*closure, defaults, keywords], originals):
            return fn
        scope = fn.__globals__ if same_globals else fn.__globals__ | used
        clone = types.FunctionType(code, scope, fn.__name__, defaults, tuple(closure))
        clone.__kwdefaults__ = keywords
        vars(clone).update(vars(fn))
        return clone

    def _cell(self, cell: types.CellType, name: str, reach: int) -> types.CellType:
        try:
            value = cell.cell_contents
        except ValueError:  # the variable is not assigned yet
            return cell
        clone = self.copy(value, name, reach)
        return cell if clone is value else types.CellType(clone)

    def _object(self, value: Any, name: str, reach: int, private: bool) -> Any:
        slots = [
            slot for slot in getattr(type(value), "__slots__", ()) if not slot.startswith("__")
        ]
        state = {slot: getattr(value, slot) for slot in slots if hasattr(value, slot)}
        state |= getattr(value, "__dict__", {})
        # Any other object may own a resource, so only a tensor is reason enough to copy it.
        is_plain = type(value).__new__ is object.__new__ and not hasattr(type(value), "__del__")
        private &= is_plain
        copied = {k: self.copy(v, f"{name}.{k}", reach, private=private) for k, v in state.items()}
        if _same(copied.values(), state.values()):
            return value
        clone = object.__new__(type(value)) if is_plain else copy.copy(value)
        for key, item in copied.items():
            # Such as an optimizer's state before its first step.
            is_shared = item is state[key] and isinstance(item, dict | list | set)
            object.__setattr__(clone, key, copy.copy(item) if is_shared else item)
        return clone


class KeepOnCpu(TorchFunctionMode):
    """Runs a program on the CPU even where it names its device, as in `x.to(device)`."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._type = device.type

    def __torch_function__(
        self, fn: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # The device's own package, as in `torch_xla.sync()`, must still find its device.
        if not sys._getframe(1).f_globals.get("__name__", "").startswith(f"torch_{self._type}"):
            args, kwargs = tree_map(self._to_cpu, (args, kwargs))
        return fn(*args, **(kwargs or {}))

    def _to_cpu(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value if value.is_cpu or value.device.type != self._type else value.cpu()
        names_device = isinstance(value, str | torch.device)
        return "cpu" if names_device and str(value).partition(":")[0] == self._type else value


def _names(code: types.CodeType) -> list[str]:
    """The global names that `code` and the functions inside it may use."""
    inner = [const for const in code.co_consts if isinstance(const, types.CodeType)]
    return [*code.co_names, *(name for const in inner for name in _names(const))]


def _item_name(name: str, key: Any) -> str:
    return f"{name}[{key!r}]" if isinstance(key, str | int) else name


def _same(copies: Any, originals: Any) -> bool:
    return all(a is b for a, b in zip(copies, originals, strict=True))
