"""A JAX function of many tensors, such as a model's gradients, as one node of the lazy graph."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from jax import Array, lax

from torch_bridge._graph import dtypes
from torch_bridge._graph.splice import Operand, Splice, is_downcasting
from torch_bridge._runtime import programs, xla
from torch_bridge._runtime.dispatcher import dispatch_key, dispatch_modes, to_functional
from torch_bridge._runtime.mutation import memory_of, overwrite
from torch_bridge._runtime.transforms import in_forward_mode, in_func_transform

Tensors = Sequence[torch.Tensor]
_Spec = tuple[torch.Size, torch.dtype, str]
_PLAIN = {torch.Tensor, torch.nn.Parameter}
_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_at_once = contextvars.ContextVar("at_once", default=False)
is_at_once = _at_once.get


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
    call, program, wide = _lowered(name, _Unpacking(fn, options), specs, len(numbers))
    device = tensors[0].device
    is_run = is_at_once() and program is not None and programs.can_run_on(device)
    if is_run and (pending := xla.pending(list(tensors))):
        xla.compute(pending)
    with dispatch_key(torch.DispatchKey.Functionalize, on=False):
        operands = [*tensors, _uploaded(numbers, wide, device)]
        results = program.run(operands) if program and is_run else call(operands)
        overwrite(written, results[: len(written)], computed=is_run)
    others = results[len(written) :]
    if not xla.flag_is_set("XLA_DISABLE_FUNCTIONALIZATION"):
        others = list(map(to_functional, others))
    if is_at_once() and not is_run:
        xla.compute([*written, *others])
    return others


@contextlib.contextmanager
def at_once() -> Iterator[None]:
    """In this block `update` adds nothing to the graph: it runs its node as a program."""
    token = _at_once.set(True)
    try:
        yield
    finally:
        _at_once.reset(token)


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
) -> tuple[programs.Call, programs.Program | None, torch.dtype]:
    """The call, its program, and the dtype of its `count` numbers.

    There is no program if the device holds another dtype than torch sees: nothing would relabel
    its results.
    """
    operands = [Operand(tuple(size), dtype, dtypes.from_xla(held)) for size, dtype, held in specs]
    is_wide = any(dtype == torch.float64 for _, dtype, _ in specs) and not is_downcasting()
    wide = torch.float64 if is_wide else torch.float32
    numbers = Operand.of_scalar(torch.int32 if is_downcasting() else wide, weak=False)
    call = Splice(name, fn, [*operands, numbers._replace(shape=(count + 1,))]).call
    as_seen = not is_downcasting() and all(x.stored == dtypes.from_torch(x.dtype) for x in operands)
    return call, programs.Program(call) if as_seen else None, wide
