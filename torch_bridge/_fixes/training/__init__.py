"""Fixes of module moves, optimizers, checkpointing and random state."""
