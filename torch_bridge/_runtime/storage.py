"""The private API for what holds a tensor's values: its buffer, its storage and its file."""

import contextlib
import re
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch._weights_only_unpickler import _get_allowed_globals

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


def key_of(storage: torch.UntypedStorage) -> int:
    return storage._cdata


def restorer(map_location: Any) -> Callable[[torch.UntypedStorage, str], torch.UntypedStorage]:
    """What `torch.load` calls with each storage and the location that it was saved from."""
    return torch.serialization._get_restore_location(map_location)


def is_skipping_data() -> bool:
    return torch.serialization._serialization_tls.skip_data


def recipe_for_device(on_host: torch.Tensor, like: torch.Tensor) -> tuple[Any, ...]:
    """What pickle stores for an XLA tensor."""
    rebuild = torch._utils._rebuild_device_tensor_from_cpu_tensor
    return rebuild, (on_host, like.dtype, str(like.device), like.requires_grad)


def renewing_allowed_globals() -> contextlib.ExitStack:
    """`weights_only` keeps the functions that it first found, and would go around a hook."""
    _get_allowed_globals.cache_clear()
    undo = contextlib.ExitStack()
    undo.callback(_get_allowed_globals.cache_clear)
    return undo


def detach_from_graphs(leaf: torch.Tensor) -> bool:
    """Whether no C++ will miss the contents of `leaf`. A graph that feeds its gradient raises."""

    def refuse(_gradients: Any) -> NoReturn:
        raise RuntimeError(
            "a tensor's `.data` was moved to or from an XLA device after the forward pass, so this "
            "backward pass cannot reach it. Move it before the forward pass."
        )

    owners = leaf._use_count  # type: ignore[attr-defined]
    if owners() == 1:
        return True
    if not leaf.requires_grad or torch.is_inference_mode_enabled():
        return False
    accumulator = torch.autograd.graph.get_gradient_edge(leaf).node
    if owners() != 2:
        return False
    accumulator.register_prehook(refuse)
    return True
