"""What `torch_bridge` needs beyond the public functions.

This is not public API: any name here may change in any release.
"""

from stablehlo._jax_internals import started_backends, without_nested_jit
from stablehlo._worker import Worker, WorkerLost

__all__ = ["Worker", "WorkerLost", "started_backends", "without_nested_jit"]
