"""The private API for what holds a tensor's values: its buffer, its storage and its file."""

import re
from typing import NamedTuple

import torch

from torch_bridge._runtime import xla
from torch_bridge._runtime.dispatcher import clone_unseen, dispatch_key, is_functional, unseen


class Description(NamedTuple):
    alias_id: int  # the id of the tensor that this one overwrites, or else its own
    is_on_host: bool  # its values have yet to be uploaded


def describe(tensor: torch.Tensor) -> Description:
    text = xla.torch_xla()._XLAC._get_xla_tensor_debug_info(tensor)
    [alias_id] = re.findall(r"^AliasID: (\d+)$", text, re.MULTILINE)
    return Description(int(alias_id), "\nIR: None\nXLAData: None\n" in text)


def owner_of_buffer(computed: torch.Tensor) -> int:
    """The id of the tensor that last claimed this one's buffer. It must not be in flight."""
    [owner], _ = xla.torch_xla()._XLAC._get_tensors_xla_device_data_node([computed])
    return owner


def wait_for_buffers() -> None:
    xla.torch_xla().core.xla_model.wait_device_ops()


def claimant(computed: torch.Tensor) -> torch.Tensor:
    """A new tensor that claims this one's buffer as the next `sync()` begins."""
    with xla.lazily(), unseen(), torch.no_grad():
        # A clone would get a buffer of its own; the target of a copy does not.
        target = clone_unseen(computed)
        with dispatch_key(torch.DispatchKey.Functionalize, on=False):
            torch.ops.aten._copy_from.default(computed, target)
    return target


def catch_up(tensor: torch.Tensor) -> None:
    """Apply the writes that were made through the tensor's aliases."""
    if is_functional(tensor):
        torch._sync(tensor)


def overwrites(result: torch.Tensor, before: torch.Tensor) -> None:
    """Tell torch_xla that `result` takes the place of `before`, and so may take its buffer."""
    with unseen(), dispatch_key(torch.DispatchKey.Functionalize, on=False):
        torch.ops.aten._propagate_xla_data.default(before, result)
