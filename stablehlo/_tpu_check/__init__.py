"""Compiling for a TPU that is not there: `python -m stablehlo check`."""
