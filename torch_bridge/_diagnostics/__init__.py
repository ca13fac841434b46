"""Finding where a program leaves the CPU's result, and where its first NaN is born."""
