"""Every use of torch_xla. It is imported on first use, because importing it patches torch."""

import ast
import contextlib
import functools
import inspect
import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch

from stablehlo.internal import started_backends
from torch_bridge._runtime.computations import Computation
from torch_bridge._runtime.dispatcher import OpOverload, unseen
from torch_bridge._runtime.requirements import require_supported_releases

ITEM = "aten::_local_scalar_dense"
own_fallbacks: set[str] = set()
_NAN_FLAG = "--xla_cpu_enable_fast_min_max"
_mode_lock = threading.RLock()  # eager mode is on or off for all threads at once


@functools.cache
def torch_xla() -> ModuleType:
    """The torch_xla module. Importing it does not start the XLA runtime."""
    require_supported_releases()
    import torch_xla

    return torch_xla


def device() -> torch.device:
    return torch_xla().device()


def device_named(name: str) -> torch.device:
    """The device that torch_xla's own functions mean by `name`; by "", this thread's."""
    return _parsed(name or torch_xla()._XLAC._xla_get_default_device())


@functools.cache
def _parsed(name: str) -> torch.device:
    with torch._C.DisableTorchFunction():  # a mode may redirect devices, as `compare`'s does
        return torch.device(name)


def ordinal_of(device: torch.device) -> int:
    """The chip's number among those of all processes, where `device.index` counts only ours."""
    [name] = torch_xla()._XLAC._xla_real_devices([str(device)])
    return int(name.partition(":")[2])


def platform() -> str:
    """JAX's name for the kind of device. Plugins that JAX does not know get portable CPU code."""
    return "tpu" if torch_xla().runtime.device_type() == "TPU" else "cpu"


def describe_device() -> dict[str, Any]:
    """The kind of chip, such as "TPU v5 lite", and how many there are."""
    xla = torch_xla()
    is_virtual = xla.runtime.is_spmd()  # such a device has no kind
    kind = xla.runtime.device_type() if is_virtual else xla.core.xla_model.xla_device_kind()
    return {"kind": kind.upper() if kind == "cpu" else kind, "count": xla.device_count()}


def keep_nan_in_max_and_min() -> None:
    """Ask the CPU plugin to follow the StableHLO spec. XLA reads its flags once, as it starts."""
    on_cpu_plugin = torch_xla().runtime.device_type() == "CPU"
    flags = os.environ.get("XLA_FLAGS", "")
    if on_cpu_plugin and _NAN_FLAG not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} {_NAN_FLAG}=false".strip()


def flag_is_set(name: str) -> bool:
    """Whether torch_xla takes the environment variable `name` for true."""
    return os.environ.get(name, "") not in ("", "0", "false")


def matmul_precision() -> str:
    """What `torch_xla.backends.set_mat_mul_precision` last set. JAX has the same names."""
    return torch_xla()._XLAC._xla_get_mat_mul_precision()


@contextlib.contextmanager
def matmul_precision_set_to(precision: str) -> Iterator[None]:
    before, set_precision = matmul_precision(), torch_xla()._XLAC._xla_set_mat_mul_precision
    set_precision(precision)
    try:
        yield
    finally:
        set_precision(before)


def require_free_chip() -> None:
    """Raise if JAX has taken the TPU that torch_xla has yet to open."""
    if platform() == "tpu" and not is_started() and "tpu" in started_backends():
        raise RuntimeError(
            "JAX has taken the TPU, so torch_xla cannot open it. This happens when a JAX array is "
            "made first, as at the top of a module. Use a NumPy array there, or set "
            "JAX_PLATFORMS=cpu before JAX is imported."
        )


def load(name: str, hlo: bytes) -> Callable[[list[torch.Tensor]], list[torch.Tensor]]:
    """A function that adds a call of the serialised module `hlo` to the lazy graph."""
    xlac = torch_xla()._XLAC
    held = Computation(xlac, name, hlo)
    add_node, node_name = xlac._xla_user_computation, f"xla_ops::{name}"
    is_eager = xlac._get_use_eager_mode

    def call(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        computation = held.loaded or held.reload()
        if not is_eager():
            return add_node(node_name, tensors, computation)
        with lazily():  # or the whole module would be compiled and run once for each result
            results = add_node(node_name, tensors, computation)
        compute(results)
        return results

    return call


def named(name: str, *operands: torch.Tensor) -> torch.Tensor:
    """The first of `operands`, through a node whose `name` enters the hash of its graph."""
    xlac = torch_xla()._XLAC
    shapes = [xlac._xla_op_tensor_shape(x, "") for x in operands]
    [result] = xlac._xla_user_computation(
        f"xla_ops::wired_{name}", operands, _first_of(repr(shapes))
    )
    return result


@functools.lru_cache(maxsize=256)
def _first_of(shapes: str) -> Any:
    builder = torch_xla().core.xla_builder
    parameters = [builder.Shape(shape) for shape in ast.literal_eval(shapes)]
    return builder.create_computation("wired", lambda first, *_: first, parameters)


def element_type_reader() -> Callable[[torch.Tensor], str]:
    """A function that gives XLA's name for what a tensor holds on the device, such as "bf16"."""
    return torch_xla()._XLAC._get_xla_tensor_shape_type


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`tensor` as a graph parameter. `Tensor.to` would make constants of 0 and 1, and recompile."""
    return torch_xla()._XLAC._xla_tensors_from_aten([tensor], [str(device)])[0]


def constant(value: bool, device: torch.device) -> torch.Tensor:
    """An upload of `value`, made out of sight of any mode."""
    with unseen():
        return upload(torch.from_numpy(np.array(value)), device)


def fresh_node(uploaded: torch.Tensor) -> torch.Tensor:
    """Another tensor on the same buffer, which will be a node of its own in the graph."""
    return torch_xla()._XLAC._get_tensors_xla_device_data_node([uploaded])[1][0]


def buffer_of(computed: torch.Tensor) -> int:
    return torch_xla()._XLAC._get_tensors_handle([computed])[0]


def known_by_its_buffer(computed: torch.Tensor) -> torch.Tensor:
    """A buffer names one tensor, by which torch.compile knows it for an input.

    This gives `computed` if it is that one, and else a new tensor that will take its place.
    """
    return torch_xla()._XLAC._get_tensors_xla_device_data_node([computed], [computed])[1][0]


def shardings_of(tensors: list[torch.Tensor]) -> Any:
    """As torch.compile records them."""
    xla = torch_xla()
    return xla._XLAC._get_xla_sharding_specs(tensors) if xla.runtime.is_spmd() else ()


def identity_of(tensor: torch.Tensor) -> str:
    """Equal for tensors that are one operand to the graph."""
    return torch_xla()._XLAC._unique_id_for_ir_and_data(tensor)


def node_of(tensor: torch.Tensor) -> int:
    """The address of the tensor's node, or 0 if it has none."""
    address, has_node, _ = identity_of(tensor).partition(",")
    return int(address) if has_node else 0


def to_host(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return torch_xla()._XLAC._xla_get_cpu_tensors(tensors)


def ops_with_own_autograd() -> list[OpOverload]:
    """The ops that torch_xla computes at AutogradXLA, above the reach of a dispatch mode."""
    names = ("einsum", "max_pool2d", "max_pool3d", "native_group_norm", "native_layer_norm")
    return [getattr(torch.ops.aten, name).default for name in names]


def count_fallback(name: str) -> None:
    """Count an op that we take to the host ourselves, as torch_xla counts those that it takes."""
    own_fallbacks.add(name)
    torch_xla()._XLAC._xla_increment_counter(name, 1)


def fallback_counts() -> dict[str, int]:
    """How often each op of any library has run on the host. `item()` is among them, as `ITEM`."""
    xlac = torch_xla()._XLAC
    names = {*xlac._get_executed_fallback_ops(), *own_fallbacks}
    return {name: count for name in names if (count := xlac._xla_counter_value(name))}


def fallback_count() -> int:
    """How many ops other than `item()` have run on the host."""
    return sum(count for name, count in fallback_counts().items() if name != ITEM)


def product_count() -> int:
    """How many matrix products and convolutions torch_xla has traced."""
    names = ("mm", "bmm", "addmm", "baddbmm", "dot", "mv", "einsum", "convolution_overrideable")
    return sum(torch_xla()._XLAC._xla_counter_value(f"xla::{name}") or 0 for name in names)


def compile_count() -> int:
    """How many graphs torch_xla has not found in its cache."""
    return torch_xla()._XLAC._xla_counter_value("UncachedCompile") or 0


def sync_count() -> int:
    """How many times `torch_xla.sync()` has been called."""
    return torch_xla()._XLAC._xla_counter_value("MarkStep") or 0


def compute(tensors: list[torch.Tensor], *, wait: bool = False) -> None:
    """Start one execution for these tensors alone. Unlike `sync`, it donates no buffer."""
    torch_xla()._XLAC._xla_sync_multi(tensors, devices=[], wait=wait, sync_xla_data=False)


def compute_all() -> None:
    """What `sync()` computes, without ending the step."""
    torch_xla()._XLAC._xla_sync_live_tensors(str(device_named("")), [], True)


def is_eager() -> bool:
    return torch_xla()._XLAC._get_use_eager_mode()


def is_started() -> bool:
    return torch_xla()._XLAC._xla_runtime_is_initialized()


def are_pending(tensors: list[torch.Tensor]) -> list[bool]:
    return torch_xla()._XLAC._check_tensor_need_materialization(tensors)


def pending(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Those of `tensors` that are still to be computed."""
    return list(itertools.compress(tensors, are_pending(tensors)))


def leaves_some_pending(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether a live tensor on their device, other than these, is still to be computed."""
    own = {creation_order(x): x for x in pending(list(tensors))}
    check = torch_xla()._XLAC._check_device_tensor_need_materialization
    return bool(own) and sum(check(str(next(iter(own.values())).device))) > len(own)


def graph_text(tensors: list[torch.Tensor]) -> str:
    """The lazy graph of `tensors`, a node to a line."""
    return torch_xla()._XLAC._get_xla_tensors_text(tensors)


def stablehlo_text(tensors: list[torch.Tensor]) -> str:
    return torch_xla().core.xla_model.get_stablehlo(tensors)


def mark_dynamic(tensor: torch.Tensor, dim: int) -> None:
    torch_xla()._XLAC._xla_mark_dynamic(tensor, dim)


def creation_order(tensor: torch.Tensor) -> int:
    return torch_xla()._XLAC._xla_get_tensor_id(tensor)


@contextlib.contextmanager
def lazily() -> Iterator[None]:
    """Leave the block's ops in the graph, even in torch_xla's eager mode."""
    if not is_eager():
        yield
        return
    set_eager = inspect.unwrap(torch_xla()._XLAC._set_use_eager_mode)  # this is no user's switch
    with _mode_lock:
        set_eager(False)
        try:
            yield
        finally:
            set_eager(True)


@contextlib.contextmanager
def fork_rng(seeds: dict[str, int | None] | None = None) -> Iterator[None]:
    """Put back the seed of each device after the block, which starts from any seed that is given.

    By default, the device is this thread's.
    """
    xlac, seeds = torch_xla()._XLAC, {"": None} if seeds is None else seeds
    before = {device: xlac._xla_get_rng_seed(device) for device in seeds}
    for device, seed in seeds.items():
        if seed is not None:
            xlac._xla_set_rng_seed(seed, device)
    try:
        yield
    finally:
        for device, seed in before.items():
            # Setting it also restarts the sequence of steps.
            if seeds[device] is not None or xlac._xla_get_rng_seed(device) != seed:
                xlac._xla_set_rng_seed(seed, device)
