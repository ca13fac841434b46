"""Make PyTorch on an XLA device give the results of PyTorch on the CPU.

Importing this package changes nothing; `enable()` does.
"""

from torch_bridge._requirements import require

require("torch")

from torch_bridge import ops  # noqa: E402
from torch_bridge._jax_op import jax_op  # noqa: E402
from torch_bridge._stablehlo_call import call_stablehlo  # noqa: E402
from torch_bridge._switch import disable, enable, enabled  # noqa: E402

__all__ = ["call_stablehlo", "disable", "enable", "enabled", "jax_op", "ops"]
from torch_bridge._diagnostics import *  # noqa: E402, F403
