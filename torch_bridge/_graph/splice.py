"""Splicing a JAX function into the lazy graph, for operands of given shapes and dtypes."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

import stablehlo
from stablehlo.internal import without_nested_jit
from torch_bridge._graph import dtypes
from torch_bridge._runtime import xla
from xla_ops.internal import accumulator


class Operand(NamedTuple):
    """What the JAX function is told about one of its arrays."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    # What the device holds. It is not `dtype` under XLA_USE_BF16 and its kin.
    stored: np.dtype
    # A Python number reaches the function weakly typed, as it would under `jax.jit`.
    weak: bool = False

    @classmethod
    def of_tensor(cls, tensor: torch.Tensor) -> "Operand":
        stored = dtypes.from_xla(xla.element_type_reader()(tensor))
        return cls(tuple(tensor.shape), tensor.dtype, stored)

    @classmethod
    def of_scalar(cls, dtype: torch.dtype, *, weak: bool) -> "Operand":
        return cls((), dtype, stored_as(dtype), weak and dtype != torch.bool)


@dataclasses.dataclass(frozen=True)
class Bound:
    """`fn` as a function of its arrays alone. Equal ones share a cached module."""

    fn: Callable[..., Any]
    # Where the arrays go among the arguments.
    slots: tuple[int, ...]
    constants: tuple[Any, ...]
    # Tells 1 from True and 0.0 from -0.0, and holds the default dtype, which `fn` may read.
    fingerprint: str

    @classmethod
    def of(cls, fn: Callable[..., Any], values: Sequence[Any], slots: Sequence[int]) -> "Bound":
        taken = set(slots)
        constants = tuple(None if i in taken else _constant(v) for i, v in enumerate(values))
        return cls(fn, tuple(slots), constants, repr((constants, torch.get_default_dtype())))

    def __call__(self, *arrays: jax.Array) -> Any:
        values = list(self.constants)
        for slot, array in zip(self.slots, arrays, strict=True):
            values[slot] = array
        return self.fn(*values)


class OwnBound(Bound):
    """`Bound` for a function of ours, which needs nothing of the `jit`s inside it."""

    def __call__(self, *arrays: jax.Array) -> Any:
        with without_nested_jit():
            return super().__call__(*arrays)


class Splice:
    """`fn`, lowered. Calling it on XLA tensors adds one node to the lazy graph."""

    def __init__(self, name: str, fn: Callable[..., Any], operands: Sequence[Operand]) -> None:
        module = as_torch_sees_it(fn, operands)
        results = jax.tree.leaves(module.outputs)
        self.tree: Any = jax.tree.structure(module.outputs)
        if not results:
            raise TypeError(f"{name} returned no array")
        labels = tuple(dtypes.to_torch(result.dtype) for result in results)
        if any(map(is_beyond_device, (*labels, *(operand.dtype for operand in operands)))):
            raise TypeError(f"{name} cannot run in complex128 on a TPU; use complex64")
        stored = tuple(map(stored_as, labels))
        specs = [jax.ShapeDtypeStruct(o.shape, o.stored, weak_type=o.weak) for o in operands]
        as_declared = tuple(specs) == module.inputs and stored == tuple(r.dtype for r in results)
        if not as_declared:
            module = _as_device_holds_it(fn, module, specs, stored)
        call = xla.load(name, module.hlo)

        # torch_xla derives a result's dtype from what it holds, and reads unsigned as signed.
        def call_and_relabel(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
            return [_labelled(*pair) for pair in zip(call(tensors), labels, strict=True)]

        # Asking makes torch_xla read its flags for good, which integers must not bring about.
        downcasting = any(label.is_floating_point for label in labels) and is_downcasting()
        unsigned = any(dtype.kind == "u" and dtype.itemsize > 1 for dtype in stored)
        self.call = call_and_relabel if downcasting or unsigned or not as_declared else call


def is_beyond_device(dtype: torch.dtype) -> bool:
    """The TPU compiler rejects complex128 or, in later releases, aborts on it."""
    return dtype == torch.complex128 and xla.platform() == "tpu"


def is_on_xla(value: Any) -> bool:
    return getattr(value, "is_xla", False)


def as_torch_sees_it(fn: Callable[..., Any], operands: Sequence[Operand]) -> stablehlo.Module:
    """`fn` lowered for the operands' torch dtypes, which decide the dtypes of its results."""
    specs = (
        jax.ShapeDtypeStruct(o.shape, dtypes.from_torch(o.dtype), weak_type=o.weak)
        for o in operands
    )
    return stablehlo.lower(fn, *specs, platform=xla.platform())


def _as_device_holds_it(
    fn: Callable[..., Any],
    declared: stablehlo.Module,
    specs: Sequence[jax.ShapeDtypeStruct],
    dtypes: tuple[np.dtype, ...],
) -> stablehlo.Module:
    """`fn` computes float32 in float32, as the host would, and the rest as the device holds it.

    If it cannot, as when a bitcast would have another shape, it computes in the declared dtypes.
    """

    def lowered(working: Iterable[np.dtype]) -> stablehlo.Module:
        return stablehlo.lower(_Stored(fn, tuple(working), dtypes), *specs, platform=xla.platform())

    pairs = zip(specs, declared.inputs, strict=True)
    with contextlib.suppress(TypeError, ValueError):
        module = lowered(s.dtype if s.dtype == d.dtype else accumulator(s.dtype) for s, d in pairs)
        if [r.shape for r in module.outputs] == [
            r.shape for r in jax.tree.leaves(declared.outputs)
        ]:
            return module
    return lowered(spec.dtype for spec in declared.inputs)


def is_downcasting() -> bool:
    """Whether the device holds float32 as bfloat16, as it does under XLA_USE_BF16."""
    return stored_as(torch.float32) != np.float32


@functools.cache
def stored_as(dtype: torch.dtype) -> np.dtype:
    """What the device holds for a new tensor of `dtype`."""
    tensor = xla.upload(torch.empty((), dtype=dtype, device="cpu"), xla.device())
    return Operand.of_tensor(tensor).stored


def _labelled(result: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype == torch.int64 != result.dtype:
        # Under XLA_USE_32BIT_LONG torch_xla cannot cast to int64, but it can promote.
        return result.new_zeros(result.shape, dtype=dtype) + result
    return result.to(dtype)


def _constant(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return dtypes.from_torch(value)
    return tuple(value) if isinstance(value, list) else value


@dataclasses.dataclass(frozen=True)
class _Stored:
    """`fn` in its `working` dtypes, with its results flattened and cast to the `stored` ones."""

    fn: Callable[..., Any]
    working: tuple[np.dtype, ...]
    stored: tuple[np.dtype, ...]

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        pairs = zip(arrays, self.working, strict=True)
        results = jax.tree.leaves(self.fn(*(x if x.weak_type else x.astype(d) for x, d in pairs)))
        return [_narrowed(jnp.asarray(r), d) for r, d in zip(results, self.stored, strict=True)]


def _narrowed(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """What is finite stays so: the largest float32, as from `nan_to_num`, would round to inf."""
    if jnp.issubdtype(dtype, jnp.floating) and x.dtype.itemsize > dtype.itemsize:
        largest = float(jnp.finfo(dtype).max)
        x = jnp.where(jnp.isfinite(x), jnp.clip(x, -largest, largest), x)
    return x.astype(dtype)
