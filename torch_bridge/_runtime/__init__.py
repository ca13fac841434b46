"""All private API of torch and torch_xla, and their flags."""
