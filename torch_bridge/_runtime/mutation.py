"""Writing in place from a kernel at the Functionalize key, as torch's generated kernels do."""

from collections.abc import Sequence

import torch

from torch_bridge._runtime.dispatcher import from_functional, is_functional, is_functional_base

_replace, _commit = torch._functionalize_replace, torch._functionalize_commit_update
_catch_up = torch._functionalize_sync
# This passes on the sharding, and lets the new value take the old one's buffer.
_take_place = torch._propagate_xla_data


def memory_of(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory. To `data_ptr`, all XLA tensors start at 0."""
    return torch._C._storage_id(tensor)  # type: ignore[attr-defined]


def overwrite(
    tensors: Sequence[torch.Tensor], contents: Sequence[torch.Tensor], *, computed: bool
) -> None:
    """A cheaper `copy_` into each of the XLA `tensors`, which keep their shapes and dtypes.

    Functionalization must be off, and `contents` in no wrapper. Contents that are `computed` have
    their buffers already.
    """
    for tensor, new in zip(tensors, contents, strict=True):
        if not is_functional(tensor):
            tensor.copy_(new)
        elif computed or is_functional_base(tensor):
            if not computed:
                _take_place(tensor, new)
            _replace(tensor, new)
            _commit(tensor)
            _catch_up(tensor)
        else:  # a view's new contents are taken anew from its base
            _catch_up(tensor)
            before = from_functional(tensor)
            _replace(tensor, new)
            _commit(tensor)
            _catch_up(tensor)
            _take_place(before, tensor)


def count_step(counts: Sequence[torch.Tensor]) -> None:
    """Add 1 to each CPU tensor. A plain number would be made a tensor once for each."""
    torch._foreach_add_(list(counts), counts[0].new_ones(()), alpha=1)
