"""Running a compiled program again by its hash, with no graph, as torch.compile does."""

from collections.abc import Callable

import torch

from torch_bridge._runtime import storage, xla

Call = Callable[[list[torch.Tensor]], list[torch.Tensor]]


class Program:
    """What `call` adds to the graph as one node, for computed tensors on this thread's device."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._run: Call | None = None

    def run(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        if self._run is not None:
            try:
                return self._run(tensors)
            except RuntimeError as error:  # torch_xla's cache of programs has a limit
                if "Failed to get computation by hash" not in str(error):
                    raise
        self._run = _compiled(self._call, _with_own_buffers(tensors))
        return self._run(tensors)


def can_run_on(device: torch.device) -> bool:
    """Under SPMD a program also depends on how its inputs are sharded."""
    return device == xla.device_named("") and not xla.torch_xla().runtime.is_spmd()


def _compiled(call: Call, tensors: list[torch.Tensor]) -> Call:
    xlac = xla.torch_xla()._XLAC
    with xla.lazily():
        results = call(tensors)
        _, parameters = xlac._get_tensors_xla_device_data_node(results, tensors)
        graph_hash = xlac._get_graph_hash(results)
        xlac._xla_warm_up_cache(results, [])
    places = {xla.buffer_of(x): index for index, x in enumerate(tensors)}
    order = [places[xla.buffer_of(x)] for x in parameters]
    return lambda given: xlac._run_cached_graph(graph_hash, [given[index] for index in order])


def _with_own_buffers(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """A program has one parameter for each buffer, so stand-ins replace those that share one."""
    xla.compute(tensors, wait=True)
    storage.wait_for_buffers()
    kept = {*{xla.buffer_of(x): index for index, x in enumerate(tensors)}.values()}
    return [x if index in kept else _stand_in(x) for index, x in enumerate(tensors)]


def _stand_in(x: torch.Tensor) -> torch.Tensor:
    return xla.upload(torch.empty(x.shape, dtype=x.dtype, device="cpu"), x.device)
