"""What fails only under torch.compile."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch

from torch_bridge._dispatch.blame import passing_on
from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._dispatch.kernels import ruled, stock_kernel
from torch_bridge._dispatch.patching import hooked
from torch_bridge._dispatch.stacks import Height
from torch_bridge._fixes.arguments import aten
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import targets, xla
from torch_bridge._runtime.dispatcher import OpOverload, is_tracing_without_data, tree_leaves
from torch_bridge._runtime.transforms import (
    compile_for_xla,
    is_traced,
    leave_uncompiled,
    real_inputs,
    share_storage,
)

_CPU = torch.DispatchKeySet(torch.DispatchKey.CPU)


def _squeezed(x: torch.Tensor) -> torch.Tensor:
    return (x[2:3] + 1).squeeze_(0)


def compiled_on_device(fn: Callable[..., Any], x: torch.Tensor, backend: str = "openxla") -> Any:
    """`fn`, compiled if `x` is on the device."""
    # Compiled code is cached, and would outlast a change of the fixes.
    fresh = FunctionType(fn.__code__.replace(), fn.__globals__, closure=fn.__closure__)
    return torch.compile(fresh, backend=backend) if is_on_xla(x) else fresh


compiled_views = Fix(
    "compiled_views",
    "`torch.compile` fails on `squeeze_` and its kin, `quantile`, `alias_copy`, and writes to "
    "two views of one tensor",
    dtypes=(torch.float32,),
    example=lambda x: compiled_on_device(_squeezed, x)(x),
)


@compiled_views.wrap(aten.as_strided_.default)
def _as_strided_(stock: Kernel, self: torch.Tensor, *layout: Any) -> torch.Tensor:
    """The CPU's kernel only sets the sizes and strides, which is all that a stand-in has."""
    if is_traced(self):
        return stock_kernel(aten.as_strided_.default, "CPU")(_CPU, self, *layout)
    return stock(self, *layout)


@compiled_views.wrap(aten.alias_copy.default, aten.detach_copy.default, key="Functionalize")
def _copy(stock: Kernel, self: torch.Tensor) -> torch.Tensor:
    """torch_xla adds no node, and then compiles nothing for a graph that has no other."""
    return self.clone() if is_on_xla(self) else stock(self)


@compiled_views.wrap(targets.OVERLAPPING_INPUTS)
def _overlapping_inputs(stock: Kernel, config: Any, inputs: list[Any], aliases: list[int]) -> Any:
    """To Python every XLA view starts at 0, so its stand-in overlaps all others of its base."""
    if all(inputs[i].device.type == "xla" for i in aliases):
        inputs = real_inputs(config, inputs)
    return stock(config, inputs, aliases)


default_backend = Fix(
    "default_backend",
    '`torch.compile` raises unless it is given `backend="openxla"`',
    dtypes=(torch.float32,),
    example=lambda x: compiled_on_device(lambda x: x[3].abs() + 1, x, "inductor")(x),
)


@default_backend.wrap(targets.DEFAULT_BACKEND)
def _choose_backend(stock: Kernel, self: Any, model_: Any, inputs_: list[Any]) -> Any:
    """Each graph chooses for itself, so one that never meets the device keeps inductor."""
    values = [inputs_, *(node.meta.get("example_value") for node in model_.graph.nodes)]
    if any(map(is_on_xla, tree_leaves(values))):
        return passing_on(compile_for_xla)(model_, inputs_)
    return stock(self, model_, inputs_)


def _zeroing_one_of_twins(x: torch.Tensor) -> torch.Tensor:
    first, second = compiled_on_device(lambda x: (y := x[3] + 1, y.clone()), x)(x)
    first.zero_()
    return second


compiled_copies = Fix(
    "compiled_copies",
    "`torch.compile` returns a tensor and its clone as one, and fails on `copy_` into an argument",
    dtypes=(torch.float32,),
    example=_zeroing_one_of_twins,
)


@compiled_copies.wrap(aten.copy.default, key="Functionalize")
def _copy_into_clone(stock: Kernel, self: torch.Tensor, *source: Any) -> torch.Tensor:
    """A traced graph has `copy` for `copy_`, and torch_xla's `copy` writes to its operand too."""
    is_real = is_on_xla(self) and not is_tracing_without_data()
    return stock(self.clone() if is_real else self, *source)


@compiled_copies.wrap(targets.TRACE_COMPILED)
def _trace_with_distinct_results(stock: Kernel, module: torch.nn.Module, traced: Any) -> Any:
    with module.register_forward_hook(_with_own_nodes):
        return stock(module, traced)


def _with_own_nodes(_module: torch.nn.Module, inputs: tuple[Any, ...], results: Any) -> Any:
    """torch_xla merges results that have one node, and compiles nothing for one that has none."""
    given = {id(x): x for x in inputs}
    by_node: dict[str, list[tuple[torch.Tensor, torch.Tensor]]] = {}

    def distinct(x: Any) -> Any:
        if not is_on_xla(x) or id(x) in given:
            return x
        twins = by_node.setdefault(xla.identity_of(x), [])
        for twin, returned in twins:
            if share_storage(x, twin):
                return returned
        twins.append((x, x if not twins and xla.pending([x]) else xla.named("copy", x)))
        return twins[-1][1]

    return list(map(distinct, results)) if isinstance(results, tuple | list) else distinct(results)


def _scaled_by_what_is_read(x: torch.Tensor) -> list[torch.Tensor]:
    @torch.library.custom_op("xla_ops_example::times_first", mutates_args=())
    def times_first(row: torch.Tensor) -> torch.Tensor:
        return row * row.tolist()[0]

    times_first.register_fake(torch.empty_like)
    run = compiled_on_device(lambda row: times_first(row), x)
    return [run(row.cpu().to(x.device)) for row in x[2:]]


compiled_reads = Fix(
    "compiled_reads",
    "`torch.compile` keeps the first call's values where a custom op reads a tensor, and with "
    "dynamic shapes where any op runs on the host",
    dtypes=(torch.float32,),
    needs=("read_back",),
    example=_scaled_by_what_is_read,
)


@compiled_reads.wrap(targets.TRY_NODE)
def _try_node(stock: Kernel, self: Any, n: torch.fx.Node) -> Any:
    """torch_xla leaves an op out of the program if it runs on the host, but sees no other read."""
    if n.op != "call_function" or getattr(n.target, "namespace", None) in ("aten", "prims"):
        return stock(self, n)
    with _noting_reads() as reads:
        result = stock(self, n)
    if reads:
        leave_uncompiled(self, n)
    return result


@compiled_reads.wrap(targets.SPLIT_COMPILED)
def _compile_graph(stock: Kernel, module: torch.fx.GraphModule, inputs: Any) -> Any:
    """torch_xla does not split a graph that takes sizes, so one that needs the host stays lazy."""
    tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
    if len(tensors) == len(inputs):
        return stock(module, inputs)
    if not all(map(is_on_xla, tensors)):
        return module
    with xla.fork_rng(), torch.random.fork_rng(devices=[]), _noting_reads() as reads:
        passing_on(module)(*[x.clone() if is_on_xla(x) else x for x in inputs])
    return module if reads else stock(module, inputs)


@contextlib.contextmanager
def _noting_reads() -> Iterator[list[bool]]:
    """Gives a list that gains an entry each time that this thread reads from the device."""
    reads: list[bool] = []
    thread = threading.get_ident()

    def read(stock: Kernel, *values: Any) -> Any:
        if threading.get_ident() == thread:
            reads.append(True)
        return stock(*values)

    def convert(_op: OpOverload, stock: Kernel, self: Any, *options: Any) -> Any:
        leaves = is_on_xla(self) and torch.device("cpu") in options
        return read(stock, self, *options) if leaves else stock(self, *options)

    with (
        hooked(targets.TO_HOST, read, Height.ABOVE_FIXES),
        ruled([aten._to_copy.default], "XLA", convert, Height.ABOVE_FIXES),
    ):
        yield reads
