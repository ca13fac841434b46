"""Turn JAX functions into StableHLO modules, without starting a JAX backend."""

from stablehlo._lowering import Module, lower

__all__ = ["Module", "lower"]
