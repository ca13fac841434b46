"""What torch_xla ran, and where."""

from torch_xla.core import xla_model
from torch_xla.debug import metrics

from torch_bridge._runtime import xla


def ops_run_on_host():
    """The ops, of any library, that left the device since the counters were last cleared."""
    return sorted(xla.fallback_counts())


def count(metric):
    """How often `metric` was recorded. "ExecuteTime" can arrive after the result, so this waits."""
    xla_model.wait_device_ops()
    return (metrics.metric_data(metric) or [0])[0]


def compiles():
    return metrics.counter_value("UncachedCompile") or 0


def compiles_by_turn(turn, turns):
    """How many graphs each call of `turn(index)` compiles."""
    counts = []
    for index in range(turns):
        before = compiles()
        turn(index)
        counts.append(compiles() - before)
    return counts
