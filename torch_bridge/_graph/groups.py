"""A JAX function of many tensors, such as a model's gradients, as one node of the lazy graph."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from jax import Array, lax

from torch_bridge._graph import dtypes
from torch_bridge._graph.splice import Operand, Splice, is_downcasting
from torch_bridge._runtime import xla
from torch_bridge._runtime.dispatcher import dispatch_key, dispatch_modes, to_functional
from torch_bridge._runtime.mutation import memory_of, overwrite
from torch_bridge._runtime.transforms import in_forward_mode, in_func_transform

Tensors = Sequence[torch.Tensor]
_Spec = tuple[torch.Size, torch.dtype, str]
_PLAIN = {torch.Tensor, torch.nn.Parameter}
_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}


def are_plain(tensors: Tensors) -> bool:
    """Whether these are ordinary real floats on one XLA device, whose ops nothing is to see."""
    return (
        not torch.compiler.is_compiling()
        and {*map(type, tensors)} <= _PLAIN
        and len(devices := {x.device for x in tensors}) == 1
        and devices.pop().type == "xla"
        and {x.dtype for x in tensors} <= _FLOATS
        and not (dispatch_modes() or in_func_transform() or in_forward_mode())
    )


def are_apart(tensors: Tensors) -> bool:
    """Whether no two share memory."""
    return len({*map(memory_of, tensors)}) == len(tensors)


def update(
    name: str,
    fn: Callable[..., Sequence[Array]],
    tensors: Tensors,
    numbers: Sequence[float],
    written: Tensors,
    *options: Any,
) -> list[torch.Tensor]:
    """Write the first results of `fn(tensors, numbers, *options)` in place, and give the rest.

    `fn` gets a list of arrays for the tensors and one for the numbers. It is lowered once for each
    value of the options, and of the tensors' shapes and dtypes.
    """
    element_type = xla.element_type_reader()
    specs = tuple([(x.shape, x.dtype, element_type(x)) for x in tensors])
    call, wide = _lowered(name, _Unpacking(fn, options), specs, len(numbers))
    with dispatch_key(torch.DispatchKey.Functionalize, on=False):
        results = call([*tensors, _uploaded(numbers, wide, tensors[0].device)])
        overwrite(written, results[: len(written)])
    if xla.flag_is_set("XLA_DISABLE_FUNCTIONALIZATION"):
        return results[len(written) :]
    return list(map(to_functional, results[len(written) :]))


def has_updated() -> bool:
    """Whether `update` has ever been called."""
    return bool(_lowered.cache_info().currsize)


def _uploaded(numbers: Sequence[float], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A new buffer each time: calls that shared one while their numbers happened to be equal
    would make another graph.
    """
    on_host = torch.tensor([*numbers, 0], dtype=dtype, device="cpu")  # never empty
    # bfloat16 would make 1 of 0.999, so there they travel as bits.
    return xla.upload(on_host.view(torch.int32) if is_downcasting() else on_host, device)


@dataclasses.dataclass(frozen=True)
class _Unpacking:
    fn: Callable[..., Sequence[Array]]
    options: tuple[Any, ...]

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        *tensors, numbers = arrays
        if numbers.dtype == np.int32:
            numbers = lax.bitcast_convert_type(numbers, np.float32)
        return self.fn(tensors, list(numbers)[:-1], *self.options)


@functools.lru_cache(maxsize=256)
def _lowered(
    name: str, fn: _Unpacking, specs: tuple[_Spec, ...], count: int
) -> tuple[Callable[[list[torch.Tensor]], list[torch.Tensor]], torch.dtype]:
    """The call, and the dtype of its `count` numbers."""
    operands = [Operand(tuple(size), dtype, dtypes.from_xla(held)) for size, dtype, held in specs]
    is_wide = any(dtype == torch.float64 for _, dtype, _ in specs) and not is_downcasting()
    wide = torch.float64 if is_wide else torch.float32
    numbers = Operand.of_scalar(torch.int32 if is_downcasting() else wide, weak=False)
    return Splice(name, fn, [*operands, numbers._replace(shape=(count + 1,))]).call, wide
