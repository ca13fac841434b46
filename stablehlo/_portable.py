"""Writing a function as StableHLO for other programs, and reading such a module back."""

from collections.abc import Callable
from typing import Any, Literal, overload

import jax

from stablehlo import _jax_internals
from stablehlo._call import Call, op_named
from stablehlo._lowering import Module, lower

Op = str | Callable[..., Any]
_BYTECODE_MAGIC = b"ML\xefR"


@overload
def export(
    op: Op, /, *args: Any, platform: str = ..., portable: Literal[False] = ..., **kwargs: Any
) -> str: ...
@overload
def export(
    op: Op, /, *args: Any, platform: str = ..., portable: Literal[True], **kwargs: Any
) -> bytes: ...
def export(
    op: Op, /, *args: Any, platform: str = "cpu", portable: bool = False, **kwargs: Any
) -> str | bytes:
    """`op(*args, **kwargs)` as StableHLO text or, with `portable`, as a portable artifact.

    Args:
        op: A JAX function, or the name of one in `xla_ops`.
        *args: Each array or `jax.ShapeDtypeStruct` becomes a parameter of `@main`, in the order
            given. Other arguments are constants.
        platform: "cpu", "cuda" or "tpu".
        portable: Whether to give an artifact, which other releases of StableHLO can read.
        **kwargs: Keyword arguments for `op`, by the same rule.

    Returns:
        The text, or the bytes of the artifact.

    >>> text = export("amax", jax.ShapeDtypeStruct((2, 3), "int64"), axis=1, platform="tpu")
    >>> "@main(%arg0: tensor<2x3xi64>) -> (tensor<2xi64>" in text
    True
    """
    call = Call(op_named(op) if isinstance(op, str) else op, *args, **kwargs)
    if not call.inputs:
        raise TypeError(
            "export needs at least one argument that is an array or its shape and dtype"
        )
    artifact = _jax_internals.to_artifact(lower(call, *call.inputs, platform=platform).text)
    # Text goes through the artifact too, which expands the ops of JAX's other dialects.
    return artifact if portable else _jax_internals.from_artifact(artifact)


def load(module: str | bytes) -> Module:
    """Parse and verify StableHLO text or a portable artifact.

    Load only artifacts that you trust: MLIR's reader can crash the process on a damaged one.

    Args:
        module: The text, or the bytes of the text or the artifact.

    Returns:
        The module. Its `outputs` are a flat tuple.

    >>> load(export("isnan", jax.ShapeDtypeStruct((4,), "float16"), portable=True)).outputs
    (ShapeDtypeStruct(shape=(4,), dtype=bool),)
    """
    if not isinstance(module, str | bytes):
        raise TypeError(
            f"expected StableHLO text or the bytes of an artifact, got {type(module).__name__}; "
            "read a file with Path.read_bytes()"
        )
    try:
        text = _text_of(module)
        loaded = Module(text, *_jax_internals.signature(text))
        loaded.hlo  # noqa: B018  # fails on an op that XLA does not have
    except (ValueError, jax.errors.JaxRuntimeError) as error:
        raise ValueError(f"not a valid StableHLO module: {error}") from None
    return loaded


def _text_of(module: str | bytes) -> str:
    if isinstance(module, str):
        return module.removeprefix("\N{BYTE ORDER MARK}")
    if module.startswith(_BYTECODE_MAGIC):
        return _jax_internals.from_artifact(module)
    try:
        return module.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError("the bytes are neither a portable artifact nor UTF-8 text") from None
