"""Make PyTorch on an XLA device give the results of PyTorch on the CPU.

Importing this package changes nothing; `enable()` does.
"""

from torch_bridge._runtime.libtpu_flags import import_jax
from torch_bridge._runtime.requirements import require

require("torch")
import_jax()

from torch_bridge import ops  # noqa: E402
from torch_bridge._diagnostics.compare.comparison import Comparison, assert_matches_cpu, compare  # noqa: E402
from torch_bridge._diagnostics.compare.report import Difference, Report  # noqa: E402
from torch_bridge._diagnostics.watch.watch import Watch, watch_nonfinite  # noqa: E402
from torch_bridge._graph.call_stablehlo import call_stablehlo  # noqa: E402
from torch_bridge._graph.jax_op import jax_op  # noqa: E402
from torch_bridge._switch import disable, enable, enabled  # noqa: E402

__all__ = [
    "Comparison",
    "Difference",
    "Report",
    "Watch",
    "assert_matches_cpu",
    "call_stablehlo",
    "compare",
    "disable",
    "enable",
    "enabled",
    "jax_op",
    "ops",
    "watch_nonfinite",
]
