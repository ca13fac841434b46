"""Fixes of how tensors are laid out, copied and read."""
