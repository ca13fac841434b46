"""Every use of JAX's private API."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax._src import config, core
from jax._src.interpreters import ad, mlir
from jax._src.lib import _jax, xla_client
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, stablehlo

from stablehlo._protobuf import without_field

Specs = tuple[jax.ShapeDtypeStruct, ...]
_MODULE_ID_FIELD = 5


@contextlib.contextmanager
def isolated_tracing() -> Iterator[None]:
    """Trace with 64-bit types and JAX's standard rules, on this thread only, with no backend."""
    with (
        jax.default_device(_unregistered_cpu()),
        config.enable_x64(True),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


def serialized_hlo(text: str) -> bytes:
    """The `HloModuleProto` of a StableHLO module."""
    computation = _jax.mlir.mlir_module_to_xla_computation(text, use_tuple_args=False)
    # The id counts this process's modules, so it would make torch_xla's graph hash vary.
    return without_field(computation.as_serialized_hlo_module_proto(), _MODULE_ID_FIELD)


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
    with mlir.make_ir_context():
        try:
            module = ir.Module.parse(text)
        except ir.MLIRError as error:
            raise ValueError(str(error)) from None
        symbols = ir.SymbolTable(module.operation)
        main: Any = symbols["main"] if "main" in symbols else None  # noqa: SIM401
        if main is None or main.operation.name != "func.func" or main.is_external:
            raise ValueError("it defines no function @main")
        return tuple(map(_spec_of, main.type.inputs)), tuple(map(_spec_of, main.type.results))


def inline(text: str, outputs: Specs, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Call the module `text` from a function that is being traced."""
    return _inline.bind(*arrays, text=text, outputs=outputs)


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
