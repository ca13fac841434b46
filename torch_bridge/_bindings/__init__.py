"""Fixes of aten ops, one module per family. Importing a module registers its fixes."""
