"""Addresses by which code can tell which tensors share memory."""

import contextlib
import threading

import torch

from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._fixes.tensors import layout, methods
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import state, targets, views
from torch_bridge._runtime.dispatcher import is_functional

_ALIGNMENT = 512
_RANGE = "_xla_address"


class _Addresses:
    """Gives each storage a range that no other will have, for as long as the storage lives."""

    def __init__(self) -> None:
        # No process can map these: their top bits are neither all 0 nor all 1. They fit an int64.
        self._next, self._lock = 2**62 + 2**55, threading.Lock()

    def of(self, storage: torch.UntypedStorage) -> int:
        if not (size := storage.nbytes()):
            return 0
        with self._lock:
            if _RANGE not in vars(storage):  # torch keeps one Python object for a storage
                vars(storage)[_RANGE] = self._next
                self._next += (size // _ALIGNMENT + 1) * _ALIGNMENT
        return vars(storage)[_RANGE]


_addresses = _Addresses()


def _is_on_device(x: torch.Tensor) -> bool:
    with views.unseen_by_subclasses():
        if is_functional(x):
            return views.holds_xla_data(x)
        return is_on_xla(x) and not state.has_own_dispatch(x)


def _tensor_address(stock: Kernel, self: torch.Tensor) -> int:
    with views.unseen_by_subclasses():
        if not self.numel():
            return 0
        if not is_functional(self):  # torch_xla would crash
            raise RuntimeError(
                "an XLA tensor has no `data_ptr` if it was made with functionalization off, as "
                "it is in a subclass's `__torch_dispatch__` and under XLA_DISABLE_FUNCTIONALIZATION"
            )
        found = layout.layout_of(self)
        # torch_xla's answer is an offset from 0, which is right only for a view of a whole tensor.
        offset = found.offset * self.itemsize if found and found.is_exact else stock(self)
        return _addresses.of(self.untyped_storage()) + offset


def _addressed() -> contextlib.ExitStack:
    undo = methods.replaced(_is_on_device, data_ptr=_tensor_address)
    undo.enter_context(
        methods.replaced(
            lambda storage: storage.device.type == "xla",
            torch.UntypedStorage,
            data_ptr=lambda _stock, storage: _addresses.of(storage),
        )
    )
    return undo


def _example(x: torch.Tensor) -> list[int]:
    start = x.untyped_storage().data_ptr()
    return [x[1:][1].data_ptr() - start, x.clone().data_ptr() == start]


data_ptr = Fix(
    "data_ptr",
    "`data_ptr()` is equal for all tensors and raises for a storage, as safetensors then does",
    dtypes=(torch.float32,),
    example=_example,
    while_on=_addressed,
)
data_ptr.wrap(targets.TRACE_VALUE)(methods.as_torchs_own)
