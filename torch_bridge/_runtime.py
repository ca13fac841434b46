"""Every use of torch_xla. It is imported on first use, because importing it patches torch."""

import functools
import os
from collections.abc import Callable
from types import ModuleType

import torch

from torch_bridge._requirements import require_supported_releases

_NAN_FLAG = "--xla_cpu_enable_fast_min_max"


@functools.cache
def torch_xla() -> ModuleType:
    """The torch_xla module. Importing it does not start the XLA runtime."""
    require_supported_releases()
    import torch_xla

    return torch_xla


def device() -> torch.device:
    return torch_xla().device()


def platform() -> str:
    """JAX's name for the kind of device. Plugins that JAX does not know get portable CPU code."""
    return "tpu" if torch_xla().runtime.device_type() == "TPU" else "cpu"


def keep_nan_in_max_and_min() -> None:
    """Ask the CPU plugin to follow the StableHLO spec. XLA reads its flags once, as it starts."""
    on_cpu_plugin = torch_xla().runtime.device_type() == "CPU"
    flags = os.environ.get("XLA_FLAGS", "")
    if on_cpu_plugin and _NAN_FLAG not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} {_NAN_FLAG}=false".strip()


def load(name: str, hlo: bytes) -> Callable[[list[torch.Tensor]], list[torch.Tensor]]:
    """A function that adds a call of the serialised module `hlo` to the lazy graph."""
    xlac = torch_xla()._XLAC
    computation = xlac._xla_op_computation_from_module_proto(name, hlo)
    call, node_name = xlac._xla_user_computation, f"xla_ops::{name}"
    return lambda tensors: call(node_name, tensors, computation)


def element_type_reader() -> Callable[[torch.Tensor], str]:
    """A function that gives XLA's name for what a tensor holds on the device, such as "bf16"."""
    return torch_xla()._XLAC._get_xla_tensor_shape_type


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`tensor` as a graph parameter. `Tensor.to` would make constants of 0 and 1, and recompile."""
    return torch_xla()._XLAC._xla_tensors_from_aten([tensor], [str(device)])[0]
