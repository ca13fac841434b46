"""Compiling a module with the TPU compiler, on a machine that has no TPU."""

import dataclasses
import functools
import importlib.metadata
import os
import re
import time
from typing import Any

import jax
from jax.experimental import topologies

from stablehlo import _jax_internals
from stablehlo._lowering import Module

TOPOLOGIES = {"v4": "v4:2x2x1", "v5e": "v5e:2x2", "v6e": "v6e:2x2"}
# Left alone, libtpu asks a cloud metadata address for these settings.
_OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "JAX_PLATFORMS": "cpu",
}
# Its handler for an abort looks for a crash-report socket.
_NO_CRASH_REPORTS = "--install_signal_handlers=false"

_INSTRUCTION = re.compile(r" = (?P<shape>.*?) (?P<opcode>[a-z][a-z-]*)\(")
# These name or prefetch memory. They compute nothing.
_BOOKKEEPING = re.compile(
    r"parameter|constant|bitcast|tuple|get-tuple-element|(copy|slice)-(start|done)"
)
# A TPU holds a 64-bit array as two halves, and converts only where a whole graph starts and ends.
_AT_THE_BOUNDARY = re.compile(r'custom_call_target="(X64Split|X64Combine|ConcatBitcast)')


@dataclasses.dataclass(frozen=True)
class Compiled:
    """What compiling took, and the compiler's own estimates of what running would take."""

    # Processor time of all threads, which unlike the clock ignores other work on the machine.
    seconds: float
    kernels: int
    bytes_accessed: int
    temporary_bytes: int


class Rejected(Exception):
    """The compiler returned an error."""


def libtpu_version() -> str:
    try:
        return importlib.metadata.version("libtpu")
    except importlib.metadata.PackageNotFoundError:
        raise ImportError(
            "libtpu, the TPU compiler, is not installed. Install it in an environment of its own: "
            "`pip install jax==0.7.1 libtpu==0.0.21` gives the one that torch_xla 2.9 uses."
        ) from None


def compile_for_chip(module: Module, chip: str) -> Compiled:
    """Loads libtpu into this process and changes its environment, so call it in a worker."""
    return compile_for_device(module, _absent_device(chip))


def compile_for_device(module: Module, device: Any) -> Compiled:
    place = jax.sharding.SingleDeviceSharding(device)
    with _jax_internals.isolated_tracing():
        fn = jax.jit(module.inline, in_shardings=place, out_shardings=place, keep_unused=True)
        lowered = fn.lower(*module.inputs)
        start = time.process_time()
        try:
            compiled: Any = lowered.compile()
        except jax.errors.JaxRuntimeError as error:
            raise Rejected(str(error).splitlines()[0].partition(", metadata=")[0]) from None
    return Compiled(
        seconds=time.process_time() - start,
        kernels=count_kernels(compiled.as_text()),
        bytes_accessed=int(compiled.cost_analysis().get("bytes accessed", 0)),
        temporary_bytes=compiled.memory_analysis().temp_size_in_bytes,
    )


def count_kernels(optimised_hlo: str) -> int:
    """The fusions and unfused instructions of the entry computation that produce an array."""
    entry = optimised_hlo.partition("\nENTRY ")[2].partition("\n}")[0]
    return sum(
        bool(re.search(r"\[\d", found["shape"]))
        and not _BOOKKEEPING.fullmatch(found["opcode"])
        and not _AT_THE_BOUNDARY.search(line)
        for line in entry.splitlines()
        if (found := _INSTRUCTION.search(line))
    )


@functools.cache
def _absent_device(chip: str) -> Any:
    flags = os.environ.get("LIBTPU_INIT_ARGS", "").removeprefix(_NO_CRASH_REPORTS)
    os.environ.update(_OFFLINE, LIBTPU_INIT_ARGS=f"{_NO_CRASH_REPORTS} {flags.strip()}".strip())
    jax.config.update("jax_platforms", "cpu")
    try:
        return topologies.get_topology_desc(TOPOLOGIES[chip], "tpu").devices[0]
    except RuntimeError as error:
        raise ImportError(
            f"jax {jax.__version__} cannot load libtpu {libtpu_version()} for {chip}: {error}"
        ) from None
