"""Every use of JAX's private API."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
from jax._src import config
from jax._src.lib import _jax, xla_client


@contextlib.contextmanager
def isolated_tracing() -> Iterator[None]:
    """Trace with 64-bit types and JAX's standard rules, on this thread only, with no backend."""
    with (
        jax.default_device(_unregistered_cpu()),
        config.enable_x64(True),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


def serialized_hlo(text: str) -> bytes:
    """The `HloModuleProto` of a StableHLO module."""
    computation = _jax.mlir.mlir_module_to_xla_computation(text, use_tuple_args=False)
    return computation.as_serialized_hlo_module_proto()


@functools.cache
def _unregistered_cpu() -> Any:
    # With no default device JAX starts all its backends, and would take the TPU from torch_xla.
    return xla_client.make_cpu_client().devices()[0]
