"""The fixes, one module per family. Importing a module registers its fixes."""

from torch_bridge._bindings import jagged, predicates, replacement  # noqa: F401
