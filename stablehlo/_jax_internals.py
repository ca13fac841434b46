"""Every use of JAX's private API."""

import contextlib
import contextvars
import functools
import graphlib
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import config, core, mesh, xla_bridge
from jax._src.interpreters import ad, mlir
from jax._src.lib import _jax, xla_client
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import func, stablehlo

from stablehlo._hlo import without_origin

Specs = tuple[jax.ShapeDtypeStruct, ...]
# The attributes by which an op names a function.
_CALLS = ("callee", "called_computation", "called_computations", "decomposition")
# torch_xla 2.9 has the XLA of August 2025, which knows this StableHLO and no later opcode.
_OLDEST_STABLEHLO = "1.12.0"
# A newer XLA has opcodes for CHLO's ops, such as sinh, and also finds them in composites.
_TO_OLD_OPS = f"""builtin.module(
    func.func(stablehlo-legalize-composite-to-call{{except=chlo.erf}}, chlo-legalize-to-stablehlo),
    stablehlo-compatibility-expander{{target={_OLDEST_STABLEHLO}}}
)"""
# What every trace runs under. Each release of JAX has only some of these settings.
_SETTINGS = {
    "allowed_constants_max_bytes": -1,
    "disable_jit": False,
    "dynamic_shapes": False,
    "eager_constant_folding": False,
    "enable_x64": True,
    "error_checking_behavior_divide": "ignore",
    "error_checking_behavior_nan": "ignore",
    "error_checking_behavior_oob": "ignore",
}
# An MLIR context takes as long to make as a small module to convert, but forgets nothing.
_MOST_TEXT_FOR_A_CONTEXT = 2**20
_contexts = threading.local()
_loops_are_kept = contextvars.ContextVar("loops_are_kept", default=False)


@contextlib.contextmanager
def isolated_tracing() -> Iterator[None]:
    """Trace with 64-bit types and JAX's standard rules, on this thread only, with no backend."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.default_device(_unregistered_cpu()))
        stack.enter_context(jax.numpy_dtype_promotion("standard"))
        stack.enter_context(jax.numpy_rank_promotion("allow"))
        for name, value in _SETTINGS.items():
            if hasattr(config, name):
                stack.enter_context(getattr(config, name)(value))
        # Under `jax.set_mesh` the module would be one for the caller's devices.
        owner: Any = mesh if hasattr(mesh, "device_context") else config
        for setting, empty in (
            (owner.abstract_mesh_context_manager, mesh.empty_abstract_mesh),
            (owner.device_context, mesh.empty_concrete_mesh),
        ):
            stack.callback(setting.set_local, setting.swap_local(empty))
        yield


@contextlib.contextmanager
def without_nested_jit() -> Iterator[None]:
    """Trace through `jax.numpy`'s own `jit`s, each of which keeps its trace of a shape for good.

    This is `jax.disable_jit`, on this thread only, but for loops, which it would unroll.
    """
    with _keeping_loops(), config.disable_jit(_can_keep_loops()), np.errstate(all="ignore"):
        yield


class _SettingsForLoops:
    """JAX's settings as its loops read them: the same, outside `_keeping_loops`."""

    def __getattr__(self, name: str) -> Any:
        if name == "disable_jit" and _loops_are_kept.get():
            return types.SimpleNamespace(value=False)
        return getattr(config, name)


@contextlib.contextmanager
def _keeping_loops() -> Iterator[None]:
    token = _loops_are_kept.set(True)
    try:
        yield
    finally:
        _loops_are_kept.reset(token)


@functools.cache
def _can_keep_loops() -> bool:
    loops: Any = sys.modules[jax.lax.scan.__module__]
    loops.config = _SettingsForLoops()

    def both() -> None:
        jax.lax.fori_loop(0, 2, lambda _, n: n + 1, 0)
        jax.lax.while_loop(lambda n: n < 0, lambda n: n + 1, 0)

    with config.disable_jit(True):
        return [eqn.primitive.name for eqn in jax.make_jaxpr(both)().eqns] == ["scan", "while"]


def started_backends() -> list[str]:
    """The platforms that JAX has opened so far."""
    return list(xla_bridge._backends)


def lowered_text(traced: Any, platform: str) -> str:
    """The StableHLO of a traced function, with its constants inside it whatever their size."""
    # As `jax.export` lowers, which also holds back ops that are too new for other compilers.
    parameters = mlir.LoweringParameters(for_export=True, hoist_constants_as_args=False)
    return traced.lower(lowering_platforms=(platform,), _private_parameters=parameters).as_text()


def serialized_hlo(text: str) -> bytes:
    """The `HloModuleProto` of a StableHLO module, in opcodes that torch_xla has."""
    computation = _jax.mlir.mlir_module_to_xla_computation(_in_old_ops(text), use_tuple_args=False)
    return without_origin(computation.as_serialized_hlo_module_proto())


def to_artifact(text: str) -> bytes:
    """A portable artifact that StableHLO releases of the last twelve weeks can also read."""
    requirement = stablehlo.StablehloCompatibilityRequirement.WEEK_12
    version = stablehlo.get_version_from_compatibility_requirement(requirement)
    return _jax.mlir.serialize_portable_artifact(text, version)


def from_artifact(artifact: bytes) -> str:
    """The text of a portable artifact. Raises `ValueError` with the reader's reasons."""
    reasons = []

    def note(diagnostic: Any) -> bool:
        reasons.append(diagnostic.message)
        return True

    context: Any = mlir.make_ir_context()
    with context, context.attach_diagnostic_handler(note):
        try:
            return str(stablehlo.deserialize_portable_artifact(context, artifact))
        except ValueError as error:
            raise ValueError("; ".join(reasons) or str(error)) from None


def signature(text: str) -> tuple[Specs, Specs]:
    """The arguments and results of `main`. Raises `ValueError` unless the module is well formed."""
    with _parsed(text) as module:
        _refuse_recursion(module)
        symbols = ir.SymbolTable(module.operation)
        main: Any = symbols["main"] if "main" in symbols else None  # noqa: SIM401
        if main is None or main.operation.name != "func.func" or main.is_external:
            raise ValueError("it defines no function @main")
        return tuple(map(_spec_of, main.type.inputs)), tuple(map(_spec_of, main.type.results))


def inline(text: str, outputs: Specs, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Call the module `text` from a function that is being traced."""
    return _inline.bind(*arrays, text=text, outputs=outputs)


@contextlib.contextmanager
def _parsed(text: str) -> Iterator[Any]:
    context, used = vars(_contexts).pop("spare", None) or (mlir.make_ir_context(), 0)
    with context, ir.Location.unknown():
        try:
            yield ir.Module.parse(text)
        except ir.MLIRError as error:
            raise ValueError(str(error)) from None
    if used + len(text) < _MOST_TEXT_FOR_A_CONTEXT:
        _contexts.spare = context, used + len(text)


def _operations(root: Any) -> Iterator[Any]:
    """`root` and every operation inside it."""
    pending = [root.operation]
    while pending:
        yield (op := pending.pop())
        pending += (inner.operation for region in op.regions for block in region for inner in block)


def _refuse_recursion(module: Any) -> None:
    """XLA follows calls until the stack overflows."""
    callees = {
        ir.StringAttr(op.attributes["sym_name"]).value: set(_callees(op))
        for op in module.body
        if "sym_name" in op.attributes
    }
    try:
        graphlib.TopologicalSorter(callees).prepare()
    except graphlib.CycleError as error:
        cycle = " -> ".join(f"@{name}" for name in reversed(error.args[1]))
        raise ValueError(f"a function calls itself: {cycle}") from None


def _callees(function: Any) -> Iterator[str]:
    # By name, because the bindings abort on reading some other attributes.
    for op in _operations(function):
        for attribute in (op.attributes[name] for name in _CALLS if name in op.attributes):
            for item in attribute if isinstance(attribute, ir.ArrayAttr) else [attribute]:
                if isinstance(item, ir.FlatSymbolRefAttr):
                    yield item.value


def _in_old_ops(text: str) -> str:
    _register_passes()
    with _parsed(text) as module:
        if "chlo.erf " in text:
            _replace(module, lambda op: op.name == "chlo.erf", _erf)
        if "@AllocateBuffer" in text:
            _replace(module, _is_allocation, _zeros)
        passmanager.PassManager.parse(_TO_OLD_OPS).run(module.operation)
        return str(module)


def _replace(module: Any, chosen: Callable[[Any], bool], build: Callable[[Any], Any]) -> None:
    for op in list(filter(chosen, _operations(module))):
        with ir.InsertionPoint(op):
            op.result.replace_all_uses_with(build(op))
        op.erase()


def _erf(op: Any) -> Any:
    """torch_xla has this opcode, so hide it from the expansion under a name that XLA reads."""
    attributes = {
        "call_target_name": ir.StringAttr.get("mhlo.erf"),
        "mhlo.attributes": ir.DictAttr.get({}),
        "mhlo.version": ir.IntegerAttr.get(ir.IntegerType.get_signless(64), 1),
    }
    results, operands = [op.result.type], list(op.operands)
    return ir.Operation.create("stablehlo.custom_call", results, operands, attributes).result


def _is_allocation(op: Any) -> bool:
    """JAX's `empty` on a TPU. It is younger than torch_xla's libtpu, which may not know it."""
    is_call = op.name == "stablehlo.custom_call"
    return is_call and ir.StringAttr(op.attributes["call_target_name"]).value == "AllocateBuffer"


def _zeros(op: Any) -> Any:
    zero = mlir.ir_constant(np.zeros((), _spec_of(op.result.type).dtype))
    return stablehlo.broadcast_in_dim(op.result.type, zero, mlir.dense_int_array([]))


@functools.cache
def _register_passes() -> None:
    stablehlo.register_stablehlo_passes()


def _spec_of(kind: Any) -> jax.ShapeDtypeStruct:
    if not (isinstance(kind, ir.RankedTensorType) and kind.has_static_shape):
        raise ValueError(f"@main may take and return only tensors of fixed shape, not {kind}")
    for dtype, element_type in mlir._dtype_to_ir_type.items():
        if dtype != jax.float0 and element_type() == kind.element_type:
            return jax.ShapeDtypeStruct(tuple(kind.shape), dtype)
    raise ValueError(f"no array has the element type of {kind}")


def _lower_inline(context: Any, *operands: Any, text: str, outputs: Specs) -> Any:
    module, outer = ir.Module.parse(text), context.module_context
    main: Any = ir.SymbolTable(module.operation)["main"]
    results = main.type.results
    name = mlir.merge_mlir_modules(outer.module, "inlined", module, outer.symbol_table)
    return func.CallOp(results, ir.FlatSymbolRefAttr.get(name), list(operands)).results


def _refuse_derivative(*_: Any, **__: Any) -> None:
    raise NotImplementedError(
        "a StableHLO module has no derivative; export its gradient as a module of its own, "
        "or call the JAX function through torch_bridge.jax_op"
    )


_inline = core.Primitive("inline_stablehlo")
_inline.multiple_results = True
_inline.def_abstract_eval(
    lambda *_, text, outputs: [core.ShapedArray(o.shape, o.dtype) for o in outputs]
)
mlir.register_lowering(_inline, _lower_inline)
ad.primitive_jvps[_inline] = _refuse_derivative


@functools.cache
def _unregistered_cpu() -> Any:
    # With no default device JAX starts all its backends, and would take the TPU from torch_xla.
    client: Any = xla_client.make_cpu_client()
    return client.devices()[0]
