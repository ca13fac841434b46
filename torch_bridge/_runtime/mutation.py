"""Writing in place from a kernel at the Functionalize key, as torch's generated kernels do."""

import torch

from torch_bridge._runtime.dispatcher import from_functional, is_functional


def memory_of(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory. To `data_ptr`, all XLA tensors start at 0."""
    return torch._C._storage_id(tensor)  # type: ignore[attr-defined]


def overwrite(tensor: torch.Tensor, contents: torch.Tensor) -> None:
    """A cheaper `tensor.copy_(contents)`, for XLA tensors of one shape and dtype.

    Functionalization must be off, and `contents` in no wrapper.
    """
    if not is_functional(tensor):
        tensor.copy_(contents)
        return
    torch._sync(tensor)
    before = from_functional(tensor)
    torch._functionalize_replace(tensor, contents)
    torch._functionalize_commit_update(tensor)
    torch._sync(tensor)
    # This passes on the sharding, and lets the new value take the old one's buffer.
    torch.ops.aten._propagate_xla_data.default(before, from_functional(tensor))
