"""Fixes of ops, one module per family."""
