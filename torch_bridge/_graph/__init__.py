"""A JAX function in torch_xla's lazy graph."""
