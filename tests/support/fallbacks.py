"""What torch_xla ran on the host."""

from torch_xla.debug import metrics


def ops_run_on_host():
    """The aten ops that left the device since the counters were last cleared."""
    return [name for name in metrics.counter_names() if name.startswith("aten::")]
