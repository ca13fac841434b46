"""Every use of torch_xla. It is imported on first use, because importing it patches torch."""

import contextlib
import functools
import hashlib
import itertools
import os
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch

from stablehlo.internal import started_backends
from torch_bridge._runtime.dispatcher import OpOverload
from torch_bridge._runtime.requirements import require_supported_releases

_NAN_FLAG = "--xla_cpu_enable_fast_min_max"


@functools.cache
def torch_xla() -> ModuleType:
    """The torch_xla module. Importing it does not start the XLA runtime."""
    require_supported_releases()
    import torch_xla

    return torch_xla


def device() -> torch.device:
    return torch_xla().device()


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
    computation = xlac._xla_op_computation_from_module_proto(name, hlo)
    add_node, node_name = xlac._xla_user_computation, f"xla_ops::{name}"
    is_eager = xlac._get_use_eager_mode

    def call(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        if not is_eager():
            return add_node(node_name, tensors, computation)
        # Eager mode would compile and run the whole module once for each result, and would
        # mistake f(p, q, p) for f(p, q, q).
        with lazily():
            wiring = graph_digest(add_node(node_name, tensors, computation))
            results = add_node(f"{node_name}_{wiring}", tensors, computation)
        compute(results)
        return results

    return call


def element_type_reader() -> Callable[[torch.Tensor], str]:
    """A function that gives XLA's name for what a tensor holds on the device, such as "bf16"."""
    return torch_xla()._XLAC._get_xla_tensor_shape_type


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`tensor` as a graph parameter. `Tensor.to` would make constants of 0 and 1, and recompile."""
    return torch_xla()._XLAC._xla_tensors_from_aten([tensor], [str(device)])[0]


def to_host(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return torch_xla()._XLAC._xla_get_cpu_tensors(tensors)


def ops_with_own_autograd() -> list[OpOverload]:
    """The ops that torch_xla computes at AutogradXLA, above the reach of a dispatch mode."""
    names = ("einsum", "max_pool2d", "max_pool3d", "native_group_norm", "native_layer_norm")
    return [getattr(torch.ops.aten, name).default for name in names]


def fallback_count() -> int:
    """How many ops torch_xla has run on the host. It counts `item()` too, which this does not."""
    xlac = torch_xla()._XLAC
    names = set(xlac._get_executed_fallback_ops()) - {"aten::_local_scalar_dense"}
    return sum(map(xlac._xla_counter_value, names))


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


def is_started() -> bool:
    return torch_xla()._XLAC._xla_runtime_is_initialized()


def pending(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Those of the XLA `tensors` that are still to be computed."""
    flags = torch_xla()._XLAC._check_tensor_need_materialization(tensors)
    return list(itertools.compress(tensors, flags))


def graph_text(tensors: list[torch.Tensor]) -> str:
    """The lazy graph of `tensors`, a node to a line."""
    return torch_xla()._XLAC._get_xla_tensors_text(tensors)


def graph_digest(tensors: list[torch.Tensor]) -> str:
    """Unlike torch_xla's hash, it covers how the graph is wired, and the precision of products."""
    text = graph_text(tensors) + matmul_precision()
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def stablehlo_text(tensors: list[torch.Tensor]) -> str:
    return torch_xla().core.xla_model.get_stablehlo(tensors)


def mark_dynamic(tensor: torch.Tensor, dim: int) -> None:
    torch_xla()._XLAC._xla_mark_dynamic(tensor, dim)


def creation_order(tensor: torch.Tensor) -> int:
    return torch_xla()._XLAC._xla_get_tensor_id(tensor)


@contextlib.contextmanager
def lazily() -> Iterator[None]:
    """Leave the block's ops in the graph, even in torch_xla's eager mode."""
    with torch_xla().experimental.eager_mode_context(False):
        yield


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
