"""Turn JAX functions into StableHLO modules and read them back, without starting a JAX backend."""

from stablehlo._lowering import Module, lower
from stablehlo._portable import export, load

__all__ = ["Module", "export", "load", "lower"]
