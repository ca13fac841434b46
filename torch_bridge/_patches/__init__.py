"""Fixes of what lies outside the dispatcher. Importing a module registers its fixes."""

from torch_bridge._patches import dynamic_shapes, loops, wiring  # noqa: F401
