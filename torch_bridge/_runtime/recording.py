"""The private API for making a module of what torch_xla traces."""

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from torch_bridge._runtime import xla
from torch_bridge._runtime.dispatcher import key_named


def _bits_of(*keys: str) -> int:
    return functools.reduce(
        operator.or_, (torch.DispatchKeySet(key_named(k)) for k in keys)
    ).raw_repr()


_NO_MODE = _bits_of("BackendSelect", "ADInplaceOrView")
_PLAIN = _bits_of("XLA", "Functionalize", "ADInplaceOrView", "AutogradXLA", "AutocastXLA")
_included, _keys_of = torch._C._dispatch_tls_local_include_set, torch._C._dispatch_keys
_saving_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def stand_in(like: torch.Tensor) -> torch.Tensor:
    """A tensor with no buffer. Reading it, or syncing while it is in use, ends the process."""
    return xla.torch_xla().core.xla_builder.create_placeholder_tensor(like.shape, like.dtype)


def module_of(
    name: str, results: list[torch.Tensor], stand_ins: Sequence[torch.Tensor | None]
) -> tuple[bytes, list[int | torch.Tensor]]:
    """The module that computes `results`, and for each parameter a stand-in's index or its data."""
    context = xla.torch_xla()._XLAC.lowering.LoweringContext(name)
    context.build(results)
    parameters = context.device_parameter_id_tensor_mapping()
    parameters |= {
        context.tensor_parameter_id(x): i for i, x in enumerate(stand_ins) if x is not None
    }
    parameters.pop(-1, None)  # a stand-in that no result needs
    return context.hlo(), [parameters[number] for number in sorted(parameters)]


def read_unhooked(computed: torch.Tensor) -> torch.Tensor:
    """A read-back that no fix or report takes for the program's."""
    return inspect.unwrap(xla.torch_xla()._XLAC._xla_get_cpu_tensors)([computed])[0]


def is_plain(x: torch.Tensor) -> bool:
    """False for other devices, subclasses with a dispatch of their own, and batched tensors."""
    return _keys_of(x).raw_repr() == _PLAIN


def is_in_mode() -> bool:
    """Whether a dispatch mode or a transform of `torch.func` is waiting for each op."""
    return _included().raw_repr() != _NO_MODE


def must_see_parts() -> bool:
    """Forward mode needs them, and a checkpoint counts what they save."""
    return forward_ad._current_level >= 0 or _saving_hooks(True) is not None


def annotates_ops() -> bool:
    """Whether each op gets a sharding or a source line of its own."""
    flags = "XLA_USE_SPMD", "XLA_AUTO_SPMD", "XLA_IR_DEBUG", "XLA_HLO_DEBUG"
    return any(map(xla.flag_is_set, flags)) or xla.torch_xla()._XLAC._get_ir_debug()


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without the part in Python that serves `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def node_type_of(function: type[torch.autograd.Function]) -> type:
    return function._backward_cls


def count_product() -> None:
    xla.torch_xla()._XLAC._xla_increment_counter("xla::mm", 1)
