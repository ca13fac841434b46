"""Reading the lazy graph and its buffers from torch_xla's memory. No other module reads memory.

torch_xla's only account of the edges is a dump that takes three times as long as tracing, and it
has no list of what `sync()` will compute. Use this module only where `is_known_build()`, and only
while no other thread can compute the same tensors, which would free their nodes.
"""

import contextlib
import ctypes
import functools
import mmap
import platform
import struct
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_bridge._runtime import xla

Addresses = np.ndarray

_KNOWN_BUILD = (
    "linux",
    "x86_64",
    "0fabc3ba44823f257e70ce397d989c8de5e362c1",  # torch 2.9.0
    "5fab7053df86c8d503b98d9e7202ca8b8d4978c7",  # torch_xla 2.9.0
)
_KNOWN_PYTHONS = {(3, 11), (3, 12), (3, 13)}
# Places of fields, in words of 8 bytes: in an XLATensor, in its Data, and in a Node.
_DATA = 2
_HANDLE, _NODE, _ORDINAL, _ID, _GENERATION, _VIEW = 1, 3, 10, 11, 12, 13
_ALIAS_ID, _IS_CLONED = 18, 19
_KIND, _OPERANDS = 1, 18
_WORDS_OF_DATA = np.arange(_IS_CLONED + 1) - 1
# In the Node of an upload, in its buffer, and in the buffer's Info.
_BUFFER, _INFO, _OWNER = 77, 14, 1
# In a Node, in each frame of its stack, and in its table of virtual functions.
_FRAMES, _OWN_HASH, _SHARDING_HASH = 7, 68, 72
_FILE, _FILE_LENGTH, _NAME_LENGTH, _LINE, _WORDS_OF_FRAME = 0, 1, 5, 8, 9
_TO_STRING = 9

_stacks_lock = threading.RLock()
_ALL_MEMORY = SimpleNamespace(
    __array_interface__={"data": (8, True), "shape": (2**44,), "typestr": "<i8", "version": 3}
)
_POINTER, _TRIPLE = ctypes.c_void_p, ctypes.c_int64 * 3
_EXECUTOR = "_ZN9torch_xla16XLAGraphExecutor"


class _Returned(ctypes.Structure):
    """A std::vector (begin, end, capacity), a lazy Value (node, its owners, index) or a Tensor."""

    _fields_ = [("words", _TRIPLE)]


# The name, the result and the parameters of each C++ function.
_IN_TORCH_XLA: dict[str, tuple[Any, ...]] = {
    "executor": (f"{_EXECUTOR}3GetEv", _POINTER),
    "live_tensors": (
        f"{_EXECUTOR}14GetLiveTensorsEPKN5torch4lazy13BackendDeviceE",
        *(_Returned, _POINTER, _POINTER),
    ),
    "free_tensors": (
        "_ZNSt6vectorIN3c1013intrusive_ptrIN9torch_xla9XLATensorENS0_6detail34"
        "intrusive_target_default_null_typeIS3_EEEESaIS7_EED1Ev",
        *(None, _POINTER),
    ),
    "value_of": ("_ZNK9torch_xla9XLATensor14CurrentIrValueEv", _Returned, _POINTER),
    "disown": (
        "_ZNSt16_Sp_counted_baseILN9__gnu_cxx12_Lock_policyE2EE10_M_releaseEv",
        *(None, _POINTER),
    ),
    "to_aten": (
        "_ZN9torch_xla6bridge17AtenFromXlaTensorEN3c1013intrusive_ptrINS_9XLATensorENS1_6detail34"
        "intrusive_target_default_null_typeIS3_EEEEb",
        *(_Returned, _POINTER, ctypes.c_bool),
    ),
    "free_aten": (
        "_ZN3c1013intrusive_ptrINS_10TensorImplENS_19UndefinedTensorImplEE6reset_Ev",
        *(None, _POINTER),
    ),
}
_IN_TORCH: dict[str, tuple[Any, ...]] = {
    "post_order": (
        "_ZN5torch4lazy4Util16ComputePostOrderEN3c108ArrayRefIPKNS0_4NodeEEE",
        *(_Returned, _POINTER, ctypes.c_size_t),
    ),
    "free": ("_ZdlPv", None, _POINTER),
    "to_python": ("_Z16THPVariable_WrapRKN2at10TensorBaseE", ctypes.py_object, _POINTER),
}


class Unsynced(NamedTuple):
    """The tensors of a device that have a node and no buffer of their own, oldest first."""

    ids: np.ndarray
    nodes: Addresses
    is_cloned: np.ndarray
    may_overwrite: bool  # false if each is still the new tensor that an op made


class Holdings(NamedTuple):
    """The tensors of a device that will have the same buffer after `sync()`, oldest first."""

    ids: np.ndarray
    buffers: Addresses
    owners: np.ndarray  # the id that each buffer now bears, or -1
    by_node: np.ndarray  # whether the tensor has yet to take the buffer from an upload's node
    overwritten: np.ndarray  # the ids of the tensors whose places the results of `sync()` take


def is_known_build() -> bool:
    revisions = torch.version.git_version, xla.torch_xla().version.__xla_gitrev__
    build = sys.platform, platform.machine(), *revisions
    return build == _KNOWN_BUILD and sys.version_info[:2] in _KNOWN_PYTHONS


def kinds(nodes: Addresses) -> np.ndarray:
    """A number for the op of each node."""
    return _field(nodes, _KIND).astype(np.uint32)


def unsynced(device: torch.device) -> Unsynced:
    """Every `sync()` pays for this, so it makes as few calls of NumPy as it can."""
    native, ordinal, memory = _native(), xla.ordinal_of(device), _memory()
    live = native.live_tensors(native.executor(), None)
    try:
        begin, end, _ = live.words
        tensors = memory[begin // 8 - 1 : end // 8 - 1] if begin else np.empty(0, np.int64)
        data = memory[(tensors >> 3) + (_DATA - 1)] >> 3
        # With XLA_DISABLE_FUNCTIONALIZATION, a view holds its node, and may have to renew it.
        of_views = {}
        for index in memory[data + (_VIEW - 1)].nonzero()[0]:
            if memory[data[index] + _ORDINAL - 1] == ordinal:
                of_views[data[index]], owners, _ = native.value_of(int(tensors[index])).words
                native.disown(owners)
        data = data[memory[data + (_HANDLE - 1)] == 0]
        words = memory[data[:, None] + _WORDS_OF_DATA]
    finally:
        native.free_tensors(ctypes.byref(live))
    if of_views:
        words[:, _NODE] = [of_views.get(*pair) for pair in zip(data, words[:, _NODE], strict=True)]
    words = words[(words[:, _ORDINAL] == ordinal) & (words[:, _NODE] != 0)].T
    is_written = (words[_ALIAS_ID] != words[_ID]) | (words[_GENERATION] != 1)
    may_overwrite = bool(of_views or np.count_nonzero(is_written))
    return Unsynced(
        words[_ID], words[_NODE], words[_IS_CLONED].astype(np.uint8) != 0, may_overwrite
    )


def holdings(device: torch.device, upload_kind: int) -> Holdings:
    with _live(device) as slots:
        data = _field(_field(slots, 0), _DATA)
        buffers, nodes = _field(data, _HANDLE), _field(data, _NODE)
        has_view = _field(data, _VIEW) != 0
        is_unsynced = (buffers == 0) & (nodes != 0)
        by_node = is_unsynced & ~_are_cloned(data)
        by_node[by_node] = kinds(nodes[by_node]) == upload_kind
        buffers[by_node] = _field(nodes[by_node], _BUFFER)
        holds = (buffers != 0) & ~has_view
        owners = _owners(buffers[holds])
        overwritten = _field(data[(is_unsynced & ~by_node) | has_view], _ALIAS_ID)
        ids = _field(data[holds], _ID)
        return Holdings(ids, buffers[holds], owners, by_node[holds], overwritten)


def owners_of_uploads(uploads: Addresses) -> np.ndarray:
    """For each of these nodes, the id that its buffer bears, or -1."""
    return _owners(_field(uploads, _BUFFER))


def sole_sources(nodes: Addresses) -> Addresses:
    """Where each node leads within two ops that have one operand, as a slice and a view do."""
    sources = nodes.copy()
    for _ in range(2):
        first = _field(sources, _OPERANDS)
        has_one = _field(sources, _OPERANDS + 1) - first == 16
        sources[has_one] = _field(first[has_one], 0)
    return sources


def tensors_with(ids: np.ndarray, device: torch.device) -> list[torch.Tensor]:
    """The live tensors that have these ids, in no wrapper of functionalization."""
    native, found = _native(), []
    with _live(device) as slots:
        for slot in slots[np.isin(_field(_field(_field(slots, 0), _DATA), _ID), ids)]:
            tensor = native.to_aten(int(slot), True)
            found.append(native.to_python(ctypes.byref(tensor)))
            native.free_aten(ctypes.byref(tensor))
    return found


def post_order(roots: Addresses) -> Addresses:
    """The nodes of a graph, each after its operands."""
    native, roots = _native(), np.ascontiguousarray(roots, np.int64)
    found = native.post_order(roots.tobytes(), len(roots))
    begin, end, _ = found.words
    nodes = np.frombuffer(ctypes.string_at(begin, end - begin), np.int64)
    native.free(begin)
    return nodes


def edges(nodes: Addresses, roots: Addresses) -> tuple[np.ndarray, np.ndarray]:
    """For `nodes` in post-order: how many operands each has, and which, and then the roots."""
    first = _field(nodes, _OPERANDS)
    counts = (_field(nodes, _OPERANDS + 1) - first) // 16  # an operand is a node and an index
    before = counts.cumsum() - counts
    slots = np.repeat(first - 16 * before, counts) + 16 * np.arange(counts.sum())
    used = np.concatenate([_field(slots, 0), roots])
    # Every node is used, so the ranks of `used` by address are ranks among `nodes`.
    return counts, nodes.argsort()[np.unique(used, return_inverse=True)[1]]


def own_hashes(nodes: Addresses) -> np.ndarray:
    """Of each node's op, options and sharding. Only that of a leaf is sure to cover its shape."""
    return _field(nodes, _OWN_HASH) ^ _field(nodes, _SHARDING_HASH)


def buffers_of(uploads: Addresses) -> Addresses:
    return _field(uploads, _BUFFER)


def texts_of(nodes: Addresses) -> Iterator[str]:
    """What each node says of itself. torch_xla's dump of a graph drops the options."""
    string = (ctypes.c_int64 * 4)()  # a std::string, which holds a short text itself
    functions = _field(_field(nodes, 0), _TO_STRING).tolist()
    for node, function in zip(nodes.tolist(), functions, strict=True):
        ctypes.PYFUNCTYPE(None, _POINTER, _POINTER)(function)(string, node)
        text = ctypes.string_at(string[0], string[1]).decode(errors="replace")
        if string[0] != ctypes.addressof(string) + 16:
            _native().free(string[0])
        yield text


def stacks_of(nodes: Addresses) -> Iterator[tuple[tuple[str, int], ...]]:
    """The files and lines, outermost first, that made each node under `keeping_stacks`."""
    known: dict[bytes, tuple[tuple[str, int], ...]] = {}
    for begin, end in zip(_field(nodes, _FRAMES), _field(nodes, _FRAMES + 1), strict=True):
        frames = _memory()[begin // 8 - 1 : end // 8 - 1].reshape(-1, _WORDS_OF_FRAME)[::-1]
        # Each node has its own copies of the names, and reading them all would take seconds.
        numbers = frames[:, [_FILE_LENGTH, _NAME_LENGTH, _LINE]].astype(np.int32)
        if (key := numbers.tobytes()) not in known:
            known[key] = tuple(
                (sys.intern(ctypes.string_at(file, length).decode(errors="replace")), line)
                for file, (length, _, line) in zip(
                    frames[:, _FILE].tolist(), numbers.tolist(), strict=True
                )
            )
        yield known[key]


def keeping_stacks() -> contextlib.ExitStack:
    """Have each new node keep the Python stack that made it, until the result is closed."""
    undo, native, xlac = contextlib.ExitStack(), _native(), xla.torch_xla()._XLAC
    # A thread then waits for the GIL as it makes a node, and for a seed it holds its device's lock
    # meanwhile. These two take the lock of every device, so they must not keep the GIL.
    for role in ("live_tensors", "free_tensors"):
        held = getattr(native, role)
        undo.callback(setattr, native, role, held)
        address = ctypes.cast(held, _POINTER).value or 0
        setattr(native, role, ctypes.CFUNCTYPE(*_IN_TORCH_XLA[role][1:])(address))
    undo.callback(xlac._set_ir_debug, xlac._get_ir_debug())
    xlac._set_ir_debug(True)
    return undo


@contextlib.contextmanager
def leaving_stacks_out() -> Iterator[None]:
    """For a block that lowers nodes. Otherwise their stacks go into the module."""
    xlac = xla.torch_xla()._XLAC
    with _stacks_lock:
        before = xlac._get_ir_debug()
        xlac._set_ir_debug(xla.flag_is_set("XLA_IR_DEBUG"))
        try:
            yield
        finally:
            xlac._set_ir_debug(before)


@contextlib.contextmanager
def _live(device: torch.device) -> Iterator[Addresses]:
    """The slots of a vector that keeps the device's tensors alive, oldest first."""
    native, ordinal = _native(), xla.ordinal_of(device)
    live = native.live_tensors(native.executor(), None)
    try:
        slots = np.arange(live.words[0], live.words[1], 8)
        yield slots[_field(_field(_field(slots, 0), _DATA), _ORDINAL) == ordinal]
    finally:
        native.free_tensors(ctypes.byref(live))


def _owners(buffers: Addresses) -> np.ndarray:
    infos = _field(buffers, _INFO)
    owners = np.full_like(infos, -1)
    owners[infos != 0] = _field(infos[infos != 0], _OWNER)
    return owners


def _are_cloned(data: Addresses) -> np.ndarray:
    return _field(data, _IS_CLONED).astype(np.uint8) != 0


def _field(objects: Addresses, word: int) -> np.ndarray:
    return _memory()[(objects >> 3) + (word - 1)]


def _memory() -> np.ndarray:
    """Every word from the address 8 on. It is never kept, or a debugger would try to print it."""
    return np.asarray(_ALL_MEMORY)


@functools.cache
def _native() -> Any:
    """The C++ functions. Calls keep the GIL."""
    libtorch = ctypes.PyDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_python.so"))
    places: dict[str, Any] = {name: (name, libtorch) for name, *_ in _IN_TORCH.values()}
    places |= _unexported([name for name, *_ in _IN_TORCH_XLA.values()])
    functions = (_IN_TORCH | _IN_TORCH_XLA).items()
    return SimpleNamespace(
        **{role: ctypes.PYFUNCTYPE(*types)(places[name]) for role, (name, *types) in functions}
    )


def _unexported(names: list[str]) -> dict[str, int]:
    """The addresses of functions that torch_xla's library lists only in its ELF symbol table."""
    path, anchor = xla.torch_xla()._XLAC.__file__, "PyInit__XLAC"
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as elf:
        headers, count = struct.unpack_from("<40xQ12xH", elf)
        sections = list(struct.iter_unpack("<4xI16xQQI20x", elf[headers : headers + 64 * count]))
        [(_, start, size, link)] = (section for section in sections if section[0] == 2)
        symbols = np.frombuffer(
            elf[start : start + size], [("name", "<u4"), ("", "V4"), ("place", "<u8"), ("", "V8")]
        )
        strings = sections[link][1]
        places = {}
        for name in (anchor, *names):
            offset = elf.find(f"\0{name}\0".encode(), strings) + 1 - strings
            places[name] = int(symbols["place"][symbols["name"] == offset][0])
    loaded_at = ctypes.c_void_p.from_buffer(ctypes.PyDLL(path)[anchor]).value or 0
    return {name: loaded_at - places[anchor] + places[name] for name in names}
