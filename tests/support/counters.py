"""What torch_xla ran, and where."""

from torch_xla.core import xla_model
from torch_xla.debug import metrics


def ops_run_on_host():
    """The aten ops that left the device since the counters were last cleared."""
    return [name for name in metrics.counter_names() if name.startswith("aten::")]


def count(metric):
    """How often `metric` was recorded. "ExecuteTime" can arrive after the result, so this waits."""
    xla_model.wait_device_ops()
    return (metrics.metric_data(metric) or [0])[0]
