"""Importing JAX without changing how libtpu starts for torch_xla.

On a TPU machine JAX turns on a launch barrier that torch_xla keeps off because it hangs
(pytorch/xla#9084). Each sets the flag only if it is absent, so the first import would decide.
"""

import importlib
import os
import sys
from pathlib import Path

_FLAG = "--xla_tpu_use_enhanced_launch_barrier"


def import_jax() -> None:
    """Afterwards the flag is off, as torch_xla wants it, unless the user has set it."""
    # If JAX is here already, only the process's first environment shows what the user set.
    if "jax" in sys.modules and "TPU_ML_PLATFORM_VERSION" in os.environ:
        users = os.fsdecode(Path("/proc/self/environ").read_bytes())
    else:
        users = os.environ.get("LIBTPU_INIT_ARGS", "")
    importlib.import_module("jax")
    if _FLAG not in users and (flags := os.environ.get("LIBTPU_INIT_ARGS")):
        os.environ["LIBTPU_INIT_ARGS"] = flags.replace(f" {_FLAG}=true", f" {_FLAG}=false")
