"""Choosing what serves a signature: our function, or torch_xla's kernel."""

import functools
from typing import Any

import torch

from torch_bridge._dispatch import schema
from torch_bridge._dispatch.blame import not_ours, passing_on
from torch_bridge._dispatch.cpu_check import check_on_cpu
from torch_bridge._dispatch.dtypes import FLOATS, REALS
from torch_bridge._dispatch.fix import Binding, Kernel
from torch_bridge._graph.plans import Plan, splice_plan
from torch_bridge._graph.scalars import as_tensor
from torch_bridge._graph.splice import is_beyond_device, is_on_xla
from torch_bridge._runtime import xla
from torch_bridge._runtime.dispatcher import OpOverload, without_autocast


def make_plan(binding: Binding, stock: Kernel, values: tuple[Any, ...], *, strict: bool) -> Plan:
    """Raises the CPU's error for bad shapes and options, and if `strict` for dtypes and devices."""
    op = binding.op
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    if strict or not all(is_on_xla(tensor) or tensor.is_cpu for tensor in tensors):
        passing_on(_check_devices)(op, values)
    is_backward = "backward" in op.__name__  # autograd passes what the forward op accepted
    refusal = None if is_backward else passing_on(check_on_cpu)(op, values)
    if refusal and strict:
        raise not_ours(refusal)
    if not _needs_fix(binding, values) or any(_is_beyond(binding, t.dtype) for t in tensors):
        return stock
    # Floats of any width and mix, as autocast makes them, have an obvious meaning.
    meaningful = {*FLOATS, *binding.beyond_cpu}
    if refusal and not (binding.kind == "lower" and _data_dtypes(op, values) <= meaningful):
        return _or_raise(stock, refusal)
    if binding.kind == "compose":
        given = {"op": op, "stock": stock}
        leading = [given[name] for name in schema.leading_parameters(binding.function)]
        return without_autocast(functools.partial(binding.function, *leading))
    traced = schema.traced_in(op, binding.static, values)
    try:
        return splice_plan(op.__name__, binding.function, values, traced)
    except Exception:
        if refusal:
            return _or_raise(stock, refusal)
        dtypes = {tensor.dtype for tensor in tensors}
        if not dtypes <= {*REALS} or (is_backward and len(dtypes & {*FLOATS}) > 1):
            return stock  # our function lacks these dtypes
        raise


def taking_numbers(op: OpOverload, stock: Kernel) -> Kernel:
    """The dispatcher hands us `x * 2` with a number for a tensor, but takes none back."""
    if not schema.begins_with_two_tensors(op):
        return stock

    def kernel(left: Any, right: Any, *rest: Any) -> Any:
        if not isinstance(right, torch.Tensor):
            right = as_tensor(right, beside=left)
        elif not isinstance(left, torch.Tensor):
            left = as_tensor(left, beside=right)
        return stock(left, right, *rest)

    return kernel


def _is_beyond(binding: Binding, dtype: torch.dtype) -> bool:
    if dtype == torch.float64 and not binding.float64_on_tpu:
        return xla.platform() == "tpu"
    return is_beyond_device(dtype)


def _needs_fix(binding: Binding, values: tuple[Any, ...]) -> bool:
    if binding.when is None:
        return True
    return binding.when(*(values[i] for i in schema.arguments_for(binding.op, binding.when)))


def _data_dtypes(op: OpOverload, values: tuple[Any, ...]) -> set[torch.dtype]:
    pairs = zip(schema.names_of(op), values, strict=True)
    data = [v for name, v in pairs if isinstance(v, torch.Tensor) and not schema.is_index(op, name)]
    return {tensor.dtype for tensor in data}


def _or_raise(stock: Kernel, refusal: Exception) -> Plan:
    """If torch_xla refuses the dtypes too, the CPU's error says best why."""
    kind, message = type(refusal), str(refusal)

    def plan(*values: Any) -> Any:
        try:
            return stock(*values)
        except Exception as error:
            raise not_ours(kind(message)) from error

    return plan


def _check_devices(op: OpOverload, values: tuple[Any, ...]) -> None:
    for name, value in zip(schema.names_of(op), values, strict=True):
        if isinstance(value, torch.Tensor) and not (
            is_on_xla(value) or (value.is_cpu and not value.ndim)
        ):
            raise RuntimeError(
                f"{op.overloadpacket} got XLA tensors, but `{name}` is on {value.device}. "
                "Move it with `.to(torch_xla.device())`."
            )
