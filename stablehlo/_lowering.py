"""Lowering a JAX function for given shapes, dtypes and platform."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax

from stablehlo import _hlo, _jax_internals, _resizing
from xla_ops.internal import inlining

PLATFORMS = ("cpu", "cuda", "tpu")


@dataclasses.dataclass(frozen=True)
class Module:
    """A lowered function. It holds no source locations, so equal functions give equal modules.

    Attributes:
        text: The module as StableHLO.
        inputs: The shape and dtype of each argument.
        outputs: What the function returns, with a `jax.ShapeDtypeStruct` for each array.
    """

    text: str = dataclasses.field(repr=False)
    inputs: tuple[jax.ShapeDtypeStruct, ...]
    outputs: Any = dataclasses.field(hash=False)

    @functools.cached_property
    def hlo(self) -> bytes:
        """The module as a serialised `HloModuleProto`, in opcodes that torch_xla 2.9 loads."""
        return _jax_internals.serialized_hlo(self.text)

    def inline(self, *arrays: jax.Array) -> Any:
        """Call the module inside a JAX function that is being lowered. It has no derivative."""
        outputs, tree = jax.tree.flatten(self.outputs)
        return jax.tree.unflatten(tree, _jax_internals.inline(self.text, tuple(outputs), arrays))


def lower(fn: Callable[..., Any], *inputs: Any, platform: str = "cpu") -> Module:
    """Lower `fn` for `platform` and for `inputs`, which need only a `shape` and a `dtype`.

    64-bit types are kept. No JAX backend starts and no JAX setting changes. The last 1,024
    modules are cached by the identity of `fn`.

    Args:
        fn: A JAX function of arrays.
        *inputs: An array or a `jax.ShapeDtypeStruct` for each of its arguments.
        platform: "cpu", "cuda" or "tpu".

    Returns:
        The module.

    >>> import jax.numpy as jnp
    >>> module = lower(jnp.negative, jax.ShapeDtypeStruct((3,), "int64"), platform="tpu")
    >>> "stablehlo.negate %arg0 : tensor<3xi64>" in module.text
    True
    """
    if platform not in PLATFORMS:
        raise ValueError(f"unknown platform {platform!r}; expected one of {', '.join(PLATFORMS)}")
    return _lower(fn, tuple(map(_spec, inputs)), platform)


def _spec(value: Any) -> jax.ShapeDtypeStruct:
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):
        raise TypeError(
            f"lower takes arrays or jax.ShapeDtypeStruct, got {value!r}; "
            "bind other arguments with functools.partial"
        )
    weak = getattr(value, "weak_type", False)
    return jax.ShapeDtypeStruct(value.shape, value.dtype, weak_type=weak)


@functools.lru_cache(maxsize=1024)
def _lower(
    fn: Callable[..., Any], inputs: tuple[jax.ShapeDtypeStruct, ...], platform: str
) -> Module:
    # A new function object each time keeps the trace out of JAX's own caches.
    def op(*arrays: jax.Array) -> Any:
        return fn(*arrays)

    with _jax_internals.isolated_tracing(), inlining():
        traced = jax.jit(op, keep_unused=True).trace(*inputs)
        outputs = jax.tree.map(lambda o: jax.ShapeDtypeStruct(o.shape, o.dtype), traced.out_info)
        if (outline := _resizing.outline(traced.jaxpr)) is None:
            return Module(_jax_internals.lowered_text(traced, platform), inputs, outputs)
        known = _first_with(outline.key, jax.tree.structure(outputs), platform)
        if not known:
            module = Module(_jax_internals.lowered_text(traced, platform), inputs, outputs)
            known.append((module, outline.sizes))
            return module
    first, old_sizes = known[0]
    sizes = dict(zip(old_sizes, outline.sizes, strict=True))
    module = Module(_resizing.resized_text(first.text, sizes), inputs, outputs)
    if hlo := _hlo.resized(first.hlo, sizes):
        vars(module)["hlo"] = hlo
    return module


@functools.lru_cache(maxsize=256)
def _first_with(*outline: Hashable) -> list[tuple[Module, tuple[int, ...]]]:
    """A place for the first module that has this outline, and for its sizes."""
    return []
