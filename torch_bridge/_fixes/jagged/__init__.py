"""Jagged tensors and `torch.segment_reduce`."""
