"""`kernels`, which transformers 5 asks for faster layers when a model is loaded or changes mode."""

import importlib

import torch

from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._dispatch.libraries import Library
from torch_bridge._runtime import hugging_face


def _example(x: torch.Tensor) -> torch.Tensor:
    kernels = importlib.import_module("kernels")
    layer = kernels.kernelize(torch.nn.Identity(), mode=kernels.Mode.TRAINING, device=x.device.type)
    return layer(x)


kernels_device = Fix(
    "kernels_device",
    "a pretrained model of transformers 5 raises in `.train()` and with `device_map`",
    dtypes=(torch.float32,),
    example=_example,
    library=Library("kernels", ">=0.19,<1"),
)


@kernels_device.wrap(hugging_face.CHECK_DEVICE_TYPE)
def _check_device_type(stock: Kernel, device_type: str) -> None:
    """No kernel is listed for XLA, so each layer keeps its own `forward`."""
    if device_type != "xla":
        stock(device_type)
