"""Jagged tensors and `torch.segment_reduce`. Importing this package registers their fixes."""

from torch_bridge._bindings.jagged import routing, segments  # noqa: F401
