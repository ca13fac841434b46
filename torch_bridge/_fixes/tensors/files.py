"""`torch.save` and `torch.load`, as for CUDA. The files load without this library too.

An XLA storage cannot be filled from a file. So a storage stays on the host with a note of its
device, and the tensors on it move as they are rebuilt.
"""

import contextlib
import contextvars
import io
from collections.abc import Iterator
from typing import Any

import torch

from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._fixes.tensors import layout
from torch_bridge._runtime import storage, targets, views
from torch_bridge._runtime.mutation import memory_of

_CHANGING_VALUES = {"_conj", "_neg_view"}


class _Save:
    """One call of `torch.save`, which reads each storage back once."""

    def __init__(self) -> None:
        # The tensor is kept so that no other storage takes its address.
        self._read: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def on_host(self, x: torch.Tensor) -> torch.Tensor | None:
        """`x` as a view of its storage's copy, or None if we cannot tell which view it is."""
        if not x.numel() or views.steps_of(x, x.numel(), among=_CHANGING_VALUES):
            return None
        if not layout.may_be_reordered(x):
            return self._copy_of(x).view(x.shape)
        found = layout.layout_of(x)
        if found is None or not found.is_exact or layout.changes_dtype(x):
            return None
        whole = self._copy_of(views.whole_storage(x))
        return whole.as_strided(found.shape, found.strides, found.offset)

    def _copy_of(self, whole: torch.Tensor) -> torch.Tensor:
        if (key := memory_of(whole)) not in self._read:
            self._read[key] = whole, whole.detach().cpu().contiguous()
        return self._read[key][1]


class _Load:
    """One call of `torch.load`, which uploads each storage once."""

    def __init__(self, map_location: Any) -> None:
        self.map_location = map_location
        self.has_data = True
        self.devices: dict[int, tuple[torch.UntypedStorage, torch.device]] = {}
        self.placed: set[int] = set()
        self._uploads: dict[tuple[int, torch.dtype], torch.Tensor] = {}

    def send(self, held: torch.UntypedStorage, device: torch.device) -> None:
        self.devices[storage.key_of(held)] = held, device

    def place(self, x: torch.Tensor) -> torch.Tensor:
        """`x`, on the device that its storage was sent to."""
        key = storage.key_of(x.untyped_storage())
        if key not in self.devices:
            return x
        self.placed.add(key)
        if not self.has_data:
            return x
        return self._uploaded(x.detach(), key).detach().requires_grad_(x.requires_grad)

    def _uploaded(self, x: torch.Tensor, key: int) -> torch.Tensor:
        held, device = self.devices[key]
        if x.is_conj() or x.is_neg() or not x.numel():
            return x.resolve_conj().resolve_neg().to(device)
        is_whole = x.is_contiguous() and x.nbytes == held.nbytes()
        if (key, x.dtype) not in self._uploads:
            self._uploads[key, x.dtype] = (x if is_whole else x.new_empty(0).set_(held)).to(device)
        whole = self._uploads[key, x.dtype]
        if is_whole:
            return whole if whole.shape == x.shape else whole.view(x.shape)
        flat, start = whole if whole.ndim == 1 else whole.view(-1), int(x.storage_offset())
        order = sorted(range(x.ndim), key=x.stride, reverse=True)
        if not (dense := x.permute(order)).is_contiguous():
            return flat.as_strided(x.shape, x.stride(), start)
        block = flat[start : start + x.numel()].view(dense.shape)  # cheaper than `as_strided`
        return block.permute([order.index(dim) for dim in range(x.ndim)])


_save = contextvars.ContextVar[_Save | None]("save", default=None)
_load = contextvars.ContextVar[_Load | None]("load", default=None)


def _example(x: torch.Tensor) -> torch.Tensor:
    file = io.BytesIO()
    torch.save([x, x.detach()], file)
    first, second = torch.load(io.BytesIO(file.getvalue()), map_location=x.device)
    first.zero_()
    return second


save_and_load = Fix(
    "save_and_load",
    "`torch.load` refuses a device or a function as `map_location`; saved ties come back apart",
    dtypes=(torch.float32,),
    example=_example,
    while_on=storage.renewing_allowed_globals,
)


@save_and_load.wrap(targets.SAVE, targets.SAVE_LEGACY)
def _saving(stock: Kernel, *args: Any, **kwargs: Any) -> None:
    token = _save.set(_Save())
    try:
        stock(*args, **kwargs)
    finally:
        _save.reset(token)


@save_and_load.wrap(targets.REDUCE_TENSOR)
def _reduce(stock: Kernel, self: torch.Tensor, proto: int) -> Any:
    save = _save.get()
    if save is None or not views.holds_xla_data(self) or storage.is_skipping_data():
        return stock(self, proto)
    with views.unseen_by_subclasses():
        on_host = None if any(self.names) else save.on_host(self)
    return stock(self, proto) if on_host is None else storage.recipe_for_device(on_host, self)


@contextlib.contextmanager
def _loading(map_location: Any) -> Iterator[_Load]:
    token = _load.set(load := _Load(map_location))
    try:
        yield load
    finally:
        _load.reset(token)
    if load.devices.keys() - load.placed:
        raise NotImplementedError(
            "the file holds a bare storage or a quantized tensor, which cannot be loaded to an XLA "
            'device. Load it with `map_location="cpu"`.'
        )


@save_and_load.wrap(targets.LOAD)
def _load_zip(stock: Kernel, file: Any, map_location: Any, *args: Any, **kwargs: Any) -> Any:
    with _loading(map_location):
        return stock(file, map_location, *args, **kwargs)


@save_and_load.wrap(targets.LOAD_LEGACY)
def _load_legacy(stock: Kernel, file: Any, map_location: Any, *args: Any, **kwargs: Any) -> Any:
    """The old format fills storages after it has built their tensors, so we build them twice."""
    restore, start, restored = storage.restorer(map_location), file.tell(), []

    def record(held: torch.UntypedStorage, location: str) -> torch.UntypedStorage:
        restored.append(restore(held, location))
        return restored[-1]

    with _loading(map_location) as load:
        load.has_data = False
        result = stock(file, record, *args, **kwargs)
        if not load.placed:
            return result
        load.has_data, filled = True, iter(restored)
        file.seek(start)
        return stock(file, lambda *_: next(filled), *args, **kwargs)


@save_and_load.wrap("torch.serialization.default_restore_location")
def _restore(stock: Kernel, storage: torch.UntypedStorage, location: Any) -> Any:
    try:
        return stock(storage, location)  # the program may have registered a way of its own
    except RuntimeError:
        if (load := _load.get()) is None or str(location).partition(":")[0] != "xla":
            raise
    load.send(storage, torch.device(location))
    return storage


@save_and_load.wrap(targets.FINISH_LOADED_TENSOR)
def _finish(stock: Kernel, tensor: torch.Tensor) -> torch.Tensor:
    load = _load.get()
    return load.place(stock(tensor)) if load and load.devices else stock(tensor)


@save_and_load.wrap(targets.REBUILD_DEVICE_TENSOR)
def _rebuild(
    stock: Kernel, data: torch.Tensor, dtype: torch.dtype, device: str, requires_grad: bool
) -> torch.Tensor:
    """The file says that the storage is the CPU's, so `map_location` has yet to hear of XLA."""
    load = _load.get()
    if load is None or not device.startswith("xla") or type(data) is not torch.Tensor:
        return stock(data, dtype, device, requires_grad)
    if data.is_cpu:
        held = data.untyped_storage()
        if storage.key_of(held) not in load.devices:
            data = data.to(storage.restorer(load.map_location)(held, device).device)
        data = load.place(data)
    return data.detach().to(dtype).requires_grad_(requires_grad)
