"""torch_xla's data loader, without its threads."""

import functools
import queue
from typing import Any

from torch_bridge._runtime import xla

ITERATE = "torch_xla.distributed.parallel_loader.MpDeviceLoader.__iter__"
_END = object()


def host_loader(device_loader: Any) -> Any:
    """The loader that an `MpDeviceLoader` reads."""
    return device_loader._loader


def batches_on_demand(device_loader: Any) -> Any:
    """An `MpDeviceLoader`'s iterator, which reads each batch only when it is asked for."""
    loaders, device = xla.torch_xla().distributed.parallel_loader, device_loader._device
    source = _OnDemand(loaders, device_loader._loader, **device_loader._parallel_loader_kwargs)
    return loaders.PerDeviceLoader(source, device)


class _OnDemand:
    """What a `PerDeviceLoader` needs of a `ParallelLoader`."""

    def __init__(
        self,
        loaders: Any,
        loader: Any,
        batches_per_execution: int = 1,
        input_sharding: Any = None,
        **_prefetching: Any,
    ) -> None:
        self.batches_per_execution = batches_per_execution
        self.per_device_samples = functools.partial(len, loader)
        self._input_sharding = input_sharding
        self._exception_queue = queue.SimpleQueue[Exception]()
        self._send = loaders.ParallelLoader.send_cpu_data_to_device
        self._batches = iter(loader)

    def next_item(self, device: Any) -> Any:
        batch = next(self._batches, _END)
        return None if batch is _END else self._send(self, [batch], device)[0]
