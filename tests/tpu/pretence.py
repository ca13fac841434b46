"""Making this process choose and lower as on a TPU. Plans are cached, so it cannot be undone."""

import os

os.environ["PJRT_DEVICE"] = "CPU"
os.environ["XLA_FLAGS"] = (
    "--xla_cpu_enable_fast_min_max=false --xla_backend_optimization_level=0 "
    "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
)

import stablehlo
from torch_bridge._runtime import xla


def pretend():
    """Gives a list that gains the function and the text of each module from now on."""
    modules, lower = [], stablehlo.lower

    def recording(fn, *inputs, platform):
        assert platform == "tpu"
        module = lower(fn, *inputs, platform=platform)
        modules.append((getattr(fn, "fn", fn), module.text))
        return module

    xla.platform = lambda: "tpu"
    stablehlo.lower = recording
    xla.device()
    return modules
