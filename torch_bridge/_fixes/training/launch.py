"""The processes that `torch_xla.launch` and `xmp.spawn` start.

Each imports the program anew, and so misses an `enable()` under `if __name__ == "__main__"`.
"""

import dataclasses
import pickle
from collections.abc import Callable
from typing import Any

import torch

from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import state, targets

# Turns on, in any process, the fixes that are on in this one. The switch keeps it up to date.
repeat_choice: Callable[[], Any] = object


def _example(x: torch.Tensor) -> bool:
    """Whether a replica's task takes the fixes with it. Once there is a device, none can start."""
    return not is_on_xla(x) or b"torch_bridge" in pickle.dumps(state.replica_task(print))


launch = Fix(
    "launch",
    "nothing: this turns the same fixes on in the processes that `torch_xla.launch` starts",
    guard=True,
    dtypes=(torch.float32,),
    example=_example,
)


@dataclasses.dataclass
class _WithFixes:
    """Calls `fn`. Unpickled, it turns the fixes on, before the child starts its runtime."""

    fn: Callable[..., Any]
    prepare: Callable[[], Any]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.fn(*args, **kwargs)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)
        self.prepare()


@launch.wrap(targets.NEW_SPAWNED_FUNCTION)
def _task(stock: Kernel, self: Any, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    stock(self, _WithFixes(fn, repeat_choice), *args, **kwargs)
