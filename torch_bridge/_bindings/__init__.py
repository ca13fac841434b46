"""The fixes, one module per family. Importing a module registers its fixes."""

from torch_bridge._bindings import (  # noqa: F401
    activations,
    arithmetic,
    extremes,
    jagged,
    linalg,
    losses,
    matmul,
    mixed_dtypes,
    normalization,
    norms,
    ordering,
    pooling,
    predicates,
    reductions,
    replacement,
    resizing,
    scans,
    scatter,
    shapes,
)
