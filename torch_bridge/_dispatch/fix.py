"""The record of a fix. `enable`, `doctor`, the op table and the tests all read it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import torch

from torch_bridge._dispatch import schema
from torch_bridge._dispatch.dtypes import REALS
from torch_bridge._dispatch.patching import replaced
from torch_bridge._runtime.dispatcher import OpOverload, decomposition_table, with_views

Function = TypeVar("Function", bound=Callable[..., Any])
# The kernel that a binding replaces. It takes a value for every parameter, by position.
Kernel = Callable[..., Any]
# Says whether a signature needs the fix; if not, torch_xla's kernel runs. It is asked once for
# each signature, for the arguments that it names, and may tell scalars only from 0 and 1.
Condition = Callable[..., Any]
Kind = Literal["lower", "compose", "intercept", "around_autograd", "route"]

FIXES: dict[str, "Fix"] = {}
_BOUND: set[tuple[OpOverload, str]] = set()


class Binder(Protocol):
    """A decorator that records a function, and gives it back unchanged."""

    def __call__(self, fn: Function, /) -> Function: ...


class Binding(NamedTuple):
    """A function for one aten overload at one dispatch key. `kind` is the method that bound it."""

    op: OpOverload
    key: str
    kind: Kind
    function: Callable[..., Any]
    when: Condition | None = None
    static: frozenset[str] = frozenset()
    float64_on_tpu: bool = True
    beyond_cpu: tuple[torch.dtype, ...] = ()


class Patch(NamedTuple):
    """A change outside the dispatcher, which lasts as long as the context that `apply` gives."""

    target: str
    apply: Callable[[], contextlib.AbstractContextManager[Any]]
    strict_only: bool = False


@dataclasses.dataclass(eq=False)
class Fix:
    """What `enable(only=[name])` turns on.

    Attributes:
        name: The op, or the feature, as users know it.
        fault: What stock torch_xla gets wrong.
        example: Shows the fault, given the 4 x 6 tensor of `examples.edge_values`.
        dtypes: The dtypes that the example is checked for.
        on_host: Whether stock torch_xla runs some of the example on the host.
        float64_on_tpu: Whether the bindings serve float64 on a TPU, which only emulates it.
        beyond_cpu: Dtypes other than floats that `lower` serves though the CPU refuses them.
        guard: Whether other fixes would do harm without this one, so that it comes on with any.
    """

    name: str
    fault: str = ""
    _: dataclasses.KW_ONLY
    example: Callable[[torch.Tensor], Any]
    dtypes: tuple[torch.dtype, ...] = REALS
    on_host: bool = False
    float64_on_tpu: bool = True
    beyond_cpu: tuple[torch.dtype, ...] = ()
    guard: bool = False
    bindings: list[Binding] = dataclasses.field(default_factory=list, init=False)
    patches: list[Patch] = dataclasses.field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        if not (self.fault or self.on_host):
            raise ValueError(f"the fix {self.name!r} names no fault")
        if FIXES.setdefault(self.name, self) is not self:
            raise ValueError(f"the fix {self.name!r} is defined twice")

    def lower(
        self, *ops: OpOverload, when: Condition | None = None, static: Collection[str] = ()
    ) -> Binder:
        """Bind a JAX function. Scalars reach it as arrays, except those named in `static`."""
        return self._binder(ops, "XLA", "lower", when, static)

    def compose(self, *ops: OpOverload, when: Condition | None = None) -> Binder:
        """Bind a torch function. A first parameter named `stock` gets torch_xla's kernel.

        It runs below functionalization: use `view_copy` and its kin, or `with_views`.
        """
        return self._binder(ops, "XLA", "compose", when)

    def decompose(self, *ops: OpOverload, when: Condition | None = None) -> None:
        """Bind torch's own decomposition of each op."""
        for op in ops:
            function = with_views(schema.by_position(op, decomposition_table[op]))
            self._add(Binding(op, "XLA", "compose", function, when))

    def intercept(self, *ops: OpOverload, key: str = "XLA") -> Binder:
        """Like `compose`, but the function sees every call, and the CPU checks none."""
        return self._binder(ops, key, "intercept")

    def around_autograd(self, *ops: OpOverload) -> Binder:
        """Bind a torch function above autograd. Its `stock` is torch's kernel, not torch_xla's."""
        return self._binder(ops, "AutogradXLA", "around_autograd")

    def use_torch_autograd(self, *ops: OpOverload) -> None:
        """Set aside kernels of torch_xla's that go around the fix, or around the derivative."""
        self.around_autograd(*ops)(_unchanged)

    def route(self, *ops: OpOverload, key: str) -> Binder:
        """Bind `fn(op, stock, keys, *args, **kwargs)` for many ops; `stock` takes the keys too.

        At the key "XLA", `fn` gets no keys.
        """
        return self._binder(ops, key, "route")

    def replace(self, target: str, *, strict_only: bool = False) -> Binder:
        """Put a function in place of `target`, a dotted name. It takes the original first."""

        def bind(fn: Function) -> Function:
            apply = functools.partial(replaced, target, fn)
            self.patches.append(Patch(target, apply, strict_only))
            return fn

        return bind

    def patch(self, target: str) -> Binder:
        """Bind a generator function that changes `target`, yields, and puts it back."""

        def bind(fn: Function) -> Function:
            self.patches.append(Patch(target, contextlib.contextmanager(fn)))
            return fn

        return bind

    def _binder(
        self,
        ops: tuple[OpOverload, ...],
        key: str,
        kind: Kind,
        when: Condition | None = None,
        static: Collection[str] = (),
    ) -> Binder:
        def bind(fn: Function) -> Function:
            for op in ops:
                if kind != "route":
                    schema.check_function(op, fn, leading=schema.takes_stock(fn))
                self._add(Binding(op, key, kind, fn, when, frozenset(static)))
            return fn

        if not ops or not all(isinstance(op, OpOverload) for op in ops):
            raise TypeError(f"{self.name} must bind overloads, such as aten.amax.default: {ops}")
        return bind

    def _add(self, binding: Binding) -> None:
        schema.check_names(binding.op, binding.static)
        if binding.when is not None:
            schema.arguments_for(binding.op, binding.when)
        if (binding.op, binding.key) in _BOUND:
            raise ValueError(f"{binding.op} is bound twice")
        _BOUND.add((binding.op, binding.key))
        self.bindings.append(
            binding._replace(float64_on_tpu=self.float64_on_tpu, beyond_cpu=self.beyond_cpu)
        )


# The fix for an op that torch_xla runs on the host, where it gives the CPU's result.
host_op = functools.partial(Fix, on_host=True, float64_on_tpu=False)


def _unchanged(stock: Kernel, *values: Any) -> Any:
    return stock(*values)
