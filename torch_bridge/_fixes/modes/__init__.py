"""Fixes of the modes that a program runs in, such as autocast and `torch.compile`."""
