"""The record of every fix. `enable`, `doctor`, the op table and the tests all read it."""

import dataclasses
import functools
import importlib
import operator
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar

import torch
from torch._ops import OpOverload

from torch_bridge._kernel import Condition, Kernel, composed_kernel, lowered_kernel

Function = TypeVar("Function", bound=Callable[..., Any])

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
NUMBERS = (*FLOATS, *INTEGERS)
REALS = (*NUMBERS, torch.bool)
COMPLEX = (torch.complex64, torch.complex128)

_FIXES: dict[str, "Fix"] = {}
_BOUND: set[tuple[OpOverload, str]] = set()


class Binding(NamedTuple):
    """A kernel for one aten overload at one dispatch key."""

    op: OpOverload
    key: str
    # Cached, and first called while torch_xla's kernel is still in place.
    kernel: Callable[[], Kernel]
    with_keyset: bool = False


@dataclasses.dataclass(eq=False)
class Fix:
    """What `enable(only=[name])` turns on.

    Attributes:
        name: The op as users know it.
        fault: What stock torch_xla gets wrong.
        dtypes: The dtypes that the fix is checked for.
        example: Shows the fault, given the 4 x 6 tensor of `_edges.edge_values`.
        patches: Changes outside the dispatcher. Each makes its change and returns its undoing.
    """

    name: str
    fault: str
    dtypes: tuple[torch.dtype, ...]
    example: Callable[[torch.Tensor], Any]
    bindings: list[Binding] = dataclasses.field(default_factory=list)
    patches: list[Callable[[], Callable[[], None]]] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        if _FIXES.setdefault(self.name, self) is not self:
            raise ValueError(f"the fix {self.name!r} is defined twice")

    def lower(
        self, *overloads: str, when: Condition | None = None, static: Collection[str] = ()
    ) -> Callable[[Function], Function]:
        """Bind a JAX function that takes every parameter of the overloads' schemas, in order.

        With no overload, the one that has the fix's name is bound. `when` sees the torch
        arguments once per signature, and `static` names scalars that the function branches on.
        """
        return self._binder(overloads, "XLA", lambda op, fn: lowered_kernel(op, fn, when, static))

    def compose(
        self, *overloads: str, when: Condition | None = None
    ) -> Callable[[Function], Function]:
        """Bind a torch function that takes torch_xla's kernel and then every parameter."""
        return self._binder(overloads, "XLA", lambda op, fn: composed_kernel(op, fn, when))

    def around_autograd(self, *overloads: str) -> Callable[[Function], Function]:
        """Bind a torch function that takes torch's own autograd kernel and then the arguments."""

        def make(op: OpOverload, fn: Callable[..., Any]) -> Kernel:
            generic = torch.library.get_kernel(op, "AutogradCPU").call_boxed
            return lambda keys, *a, **k: fn(functools.partial(generic, keys), *a, **k)

        return self._binder(overloads, "AutogradXLA", make)

    def use_torch_autograd(self, *overloads: str) -> None:
        """Set aside autograd kernels of torch_xla's that would go around the fix."""
        self.around_autograd(*overloads)(operator.call)

    def _binder(
        self, overloads: tuple[str, ...], key: str, make: Callable[[OpOverload, Any], Kernel]
    ) -> Callable[[Function], Function]:
        def bind(fn: Function) -> Function:
            for op in map(_aten, overloads or [self.name]):
                kernel = functools.cache(functools.partial(make, op, fn))
                self._add(Binding(op, key, kernel, with_keyset=key != "XLA"))
            return fn

        return bind

    def _add(self, binding: Binding) -> None:
        if (binding.op, binding.key) in _BOUND:
            raise ValueError(f"{binding.op} is bound twice")
        _BOUND.add((binding.op, binding.key))
        self.bindings.append(binding)


def all_fixes() -> dict[str, Fix]:
    """Every fix by name, family after family."""
    importlib.import_module("torch_bridge._bindings")
    return _FIXES


def _aten(overload: str) -> OpOverload:
    name, _, variant = overload.partition(".")
    return getattr(getattr(torch.ops.aten, name), variant or "default")
