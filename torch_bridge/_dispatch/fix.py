"""The record of a fix. `enable`, `doctor`, the op table and the tests all read it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import torch

from torch_bridge._dispatch import schema
from torch_bridge._dispatch.dtypes import REALS
from torch_bridge._dispatch.libraries import Library
from torch_bridge._runtime.dispatcher import OpOverload, op_named

Function = TypeVar("Function", bound=Callable[..., Any])
# The kernel that a binding replaces. It takes a value for every parameter, by position.
Kernel = Callable[..., Any]
# Says whether a signature needs the fix; if not, torch_xla's kernel runs. It is asked once for
# each signature, for the arguments that it names, and may tell scalars only from 0, 1 and 2.
Condition = Callable[..., Any]
Kind = Literal["lower", "compose", "wrap"]

# An overload, or the name of a library's op that may not exist yet, such as "torchvision::nms".
Op = OpOverload | str

FIXES: dict[str, "Fix"] = {}
_COMPUTED: set[OpOverload] = set()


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
    spared: tuple[torch.dtype, ...] = ()
    provided: Callable[[], bool] = lambda: True
    float64_on_tpu: bool = True
    beyond_cpu: tuple[torch.dtype, ...] = ()


class Patch(NamedTuple):
    """A hook for the Python function whose dotted name is `target`."""

    target: str
    function: Callable[..., Any]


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
        needs: The names of the fixes that come on with this one.
        while_on: Gives a context for state of the fix's own, which lasts as long as the fix is on.
        library: The module that the fix waits for, if it is a fix of another library.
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
    needs: tuple[str, ...] = ()
    while_on: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    library: Library | None = None
    # By the name of each op of the library, how to bind it once it exists.
    awaited: list[tuple[str, Callable[..., Binding]]] = dataclasses.field(
        default_factory=list, init=False
    )
    bindings: list[Binding] = dataclasses.field(default_factory=list, init=False)
    patches: list[Patch] = dataclasses.field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        if not (self.fault or self.on_host):
            raise ValueError(f"the fix {self.name!r} names no fault")
        if FIXES.setdefault(self.name, self) is not self:
            raise ValueError(f"the fix {self.name!r} is defined twice")

    @property
    def ops(self) -> list[OpOverload]:
        """The ops whose results the fix decides, which a cast for autocast does not."""
        return [binding.op for binding in self.bindings if binding.key != "AutocastXLA"]

    def lower(
        self,
        *ops: Op,
        when: Condition | None = None,
        static: Collection[str] = (),
        spared: tuple[torch.dtype, ...] = (),
    ) -> Binder:
        """Bind a JAX function. Scalars reach it as arrays, except those named in `static`.

        Operands that are all of one `spared` dtype go straight to torch_xla, which is quicker than
        `when`. That is for frequent ops, whose kernel refuses every shape that the CPU refuses.
        """
        return self._binder(ops, "XLA", "lower", when=when, static=frozenset(static), spared=spared)

    def compose(
        self, *ops: Op, when: Condition | None = None, spared: tuple[torch.dtype, ...] = ()
    ) -> Binder:
        """Bind a torch function. A first parameter named `stock` gets torch_xla's kernel.

        It runs below autocast and functionalization: use `view_copy`, or `with_views`.
        """
        return self._binder(ops, "XLA", "compose", when=when, spared=spared)

    def wrap(
        self,
        *targets: Op,
        key: str = "XLA",
        provided: Callable[[], bool] = lambda: True,
    ) -> Binder:
        """Bind a function that sees every call of ops at `key`, or of functions by dotted name.

        A function's hook takes `stock` first. An op's rule may begin with any of `op`, `stock` and
        `keys`, in that order; one that takes the dispatch keys hands them on to `stock` itself.
        The CPU checks no call. `provided` is asked as the fix is turned on.
        """
        names = [target for target in targets if isinstance(target, str) and "::" not in target]
        if not names:
            return self._binder(targets, key, "wrap", provided=provided)

        def bind(fn: Function) -> Function:
            self.patches.extend(Patch(name, fn) for name in names)
            return fn

        return bind

    def bind_awaited(self) -> None:
        """Bind the ops of the library, which has now been imported."""
        bound = {(binding.op, binding.key) for binding in self.bindings}
        for binding in [make(op=op_named(name)) for name, make in self.awaited]:
            if (binding.op, binding.key) not in bound:
                self._add(binding)

    def _binder(self, ops: tuple[Op, ...], key: str, kind: Kind, **options: Any) -> Binder:
        def bind(fn: Function) -> Function:
            make = functools.partial(Binding, key=key, kind=kind, function=fn, **options)
            for op in ops:
                if isinstance(op, str):
                    self.awaited.append((op, make))
                else:
                    self._add(make(op=op))
            return fn

        if not ops or not all(isinstance(op, Op if self.library else OpOverload) for op in ops):
            raise TypeError(f"{self.name} must bind overloads, such as aten.amax.default: {ops}")
        return bind

    def _add(self, binding: Binding) -> None:
        schema.check_function(binding.op, binding.function)
        schema.check_names(binding.op, binding.static)
        if binding.when is not None:
            schema.arguments_for(binding.op, binding.when)
        if binding.kind != "wrap":
            if binding.op in _COMPUTED:
                raise ValueError(f"{binding.op} is bound twice; a second fix can only wrap it")
            _COMPUTED.add(binding.op)
        self.bindings.append(
            binding._replace(float64_on_tpu=self.float64_on_tpu, beyond_cpu=self.beyond_cpu)
        )


# The fix for an op that torch_xla runs on the host, where it gives the CPU's result.
host_op = functools.partial(Fix, on_host=True, float64_on_tpu=False)
