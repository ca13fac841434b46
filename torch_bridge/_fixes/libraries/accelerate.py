"""Where accelerate treats XLA otherwise than the CPU and CUDA. `Trainer` is built on it."""

import contextlib
import copy
import functools
import importlib
import os
import pickle
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import Any

import torch

from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._dispatch.libraries import Library
from torch_bridge._fixes import importers
from torch_bridge._fixes.tensors import methods
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import hugging_face, loaders, views, xla
from torch_bridge._runtime.mutation import memory_of

_ACCELERATE = Library("accelerate", ">=1,<2")
_GATHER = "accelerate.utils.operations.gather_object"
_SAVE_STATE = "accelerate.checkpointing.save_accelerator_state"
_BF16_FLAGS = ("XLA_USE_BF16", "XLA_DOWNCAST_BF16")


def _module(name: str) -> Any:
    return sys.modules[f"accelerate.{name}"]


@contextlib.contextmanager
def _answering(has_tpu: bool, name: str) -> Iterator[None]:
    """Tell one module of accelerate that there is a TPU, or no XLA at all."""
    from unittest import mock  # slow to import, and only the examples need it

    def answer(check_is_tpu: bool = False, check_is_gpu: bool = False) -> bool:
        return has_tpu and not check_is_gpu

    with mock.patch.object(_module(name), "is_torch_xla_available", answer):
        yield


@contextlib.contextmanager
def _set_up_for(x: torch.Tensor) -> Iterator[Any]:
    """accelerate with the one device of `x`. Left to itself, it would take all that there are."""
    accelerate = importlib.import_module("accelerate")
    hugging_face.reset_accelerate()
    try:
        with _answering(False, "state"):
            state = accelerate.PartialState(cpu=True)
        if is_on_xla(x):
            state.distributed_type, state.device = accelerate.DistributedType.XLA, x.device
        yield accelerate
    finally:
        hugging_face.reset_accelerate()


def _bf16_example(x: torch.Tensor) -> list[bool]:
    """Whether there is autocast, and a flag, once accelerate is told that it has a TPU."""
    from unittest import mock

    with (
        _set_up_for(x) as accelerate,
        _answering(True, "state"),
        _answering(True, "utils.imports"),
        mock.patch.dict(os.environ, dict.fromkeys(_BF16_FLAGS, "0")),
    ):
        return [accelerate.Accelerator(mixed_precision="bf16").native_amp, _has_bf16_flag()]


accelerate_bf16 = Fix(
    "accelerate_bf16",
    "on a TPU, `bf16=True` sets `XLA_USE_BF16`, so weights are bfloat16 and small updates are lost",
    dtypes=(torch.float32,),
    needs=("autocast",),
    example=_bf16_example,
    library=_ACCELERATE,
)


def _has_bf16_flag() -> bool:
    return any(map(xla.flag_is_set, _BF16_FLAGS))


@accelerate_bf16.wrap("accelerate.state.AcceleratorState.__init__")
def _new_state(
    stock: Kernel, self: Any, mixed_precision: str | None = None, *args: Any, **kwargs: Any
) -> None:
    """The flags are never set, even for a moment, as another replica's thread could read them."""
    if hugging_face.has_precision(self) or not _would_set_flags(mixed_precision):
        stock(self, mixed_precision, *args, **kwargs)
        return
    stock(self, "no", *args, **kwargs)
    hugging_face.set_precision(self, "bf16")
    self.downcast_bfloat = False


def _would_set_flags(precision: str | None) -> bool:
    """Whether accelerate would, though the user has not asked it to."""
    if precision is None:
        precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if precision.lower() != "bf16" or os.environ.get("ACCELERATE_DOWNCAST_BF16"):
        return False
    return _module("state").is_torch_xla_available(check_is_tpu=True)


@accelerate_bf16.wrap("accelerate.accelerator.Accelerator.__init__")
def _new_accelerator(stock: Kernel, self: Any, *args: Any, **kwargs: Any) -> None:
    stock(self, *args, **kwargs)
    if self.distributed_type == "XLA" and self.mixed_precision == "bf16" and not _has_bf16_flag():
        self.native_amp = True


def _gather_example(x: torch.Tensor) -> list[int]:
    with _set_up_for(x) as accelerate:
        return accelerate.utils.gather_object([1, 2])


accelerate_gather = Fix(
    "accelerate_gather",
    "`gather_object` raises, and so does TRL's `GRPOTrainer`",
    dtypes=(torch.float32,),
    example=_gather_example,
    while_on=functools.partial(importers.rebound, _GATHER),
    library=_ACCELERATE,
)


@accelerate_gather.wrap(_GATHER)
def _gather_object(stock: Kernel, object: Any) -> Any:
    state = _module("state").PartialState()
    if state.distributed_type != "XLA":
        return stock(object)
    if state.num_processes == 1:
        return object
    parts = xla.torch_xla().core.xla_model.rendezvous("gather_object", pickle.dumps(object))
    return [item for part in parts for item in pickle.loads(part)]


def _loader_example(x: torch.Tensor) -> list[bool]:
    """Whether each batch is read by the thread that asks for it, and is known as the last."""
    caller = threading.get_ident()
    rows: Any = range(3)
    loader = torch.utils.data.DataLoader(rows, collate_fn=lambda _: threading.get_ident() == caller)
    with _set_up_for(x) as accelerate:
        accelerator = accelerate.Accelerator()
        loader = accelerator.prepare(loader)
        return [
            flag for own in loader for flag in (own, accelerator.gradient_state.end_of_dataloader)
        ]


def _attribute_of_loader(self: Any, name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
    return getattr(loaders.host_loader(self), name)


def _with_loaders_attributes() -> contextlib.ExitStack:
    wrapper = getattr(_module("data_loader"), "MpDeviceLoaderWrapper", None)
    if wrapper is None:  # under USE_TORCH_XLA=0
        return contextlib.ExitStack()
    return methods.attribute_set("__getattr__", _attribute_of_loader, wrapper)


accelerate_loader = Fix(
    "accelerate_loader",
    "a prepared loader ends early in a thread, so `gather_for_metrics` drops samples and "
    "`accumulate` steps at the wrong batches; it has no `dataset`, and hides a dataset's errors",
    dtypes=(torch.float32,),
    example=_loader_example,
    while_on=_with_loaders_attributes,
    library=_ACCELERATE,
)


@accelerate_loader.wrap(loaders.ITERATE)
def _iterate(stock: Kernel, self: Any) -> Any:
    """accelerate's loader tells the whole program which batch it is at, so none may read ahead."""
    if isinstance(loaders.host_loader(self), _module("data_loader").DataLoaderStateMixin):
        return loaders.batches_on_demand(self)
    return stock(self)


def _state_example(x: torch.Tensor) -> torch.Tensor:
    weight = torch.nn.Parameter(x[3].clone())
    with _set_up_for(x) as accelerate, tempfile.TemporaryDirectory() as folder:
        accelerator = accelerate.Accelerator()
        model = accelerator.prepare(torch.nn.ParameterList([weight, weight]))
        accelerator.save_state(folder)
        model[0].detach().zero_()
        accelerator.load_state(folder)
    return model[1]


accelerate_state = Fix(
    "accelerate_state",
    "`save_state` writes a tied weight twice, and `load_state` refuses the file",
    dtypes=(torch.float32,),
    needs=("accelerate_loader", "data_ptr", "module_to"),
    example=_state_example,
    while_on=functools.partial(importers.rebound, _SAVE_STATE),
    library=_ACCELERATE,
)


@accelerate_state.wrap(_SAVE_STATE)
def _save_state(
    stock: Kernel, output_dir: Any, model_states: Any, *args: Any, **kwargs: Any
) -> Any:
    """accelerate looks for ties only after it has copied each weight to the host."""
    if kwargs.get("safe_serialization", True):
        model_states = [_without_repeats(weights) for weights in model_states]
    return stock(output_dir, model_states, *args, **kwargs)


def _without_repeats(weights: Any) -> Any:
    kept, first_names = copy.copy(weights), dict[int, str]()
    for name, x in weights.items():
        if _fills_its_memory(x) and first_names.setdefault(memory_of(x), name) != name:
            del kept[name]
    return kept


def _fills_its_memory(x: Any) -> bool:
    return is_on_xla(x) and views.holds_xla_data(x) and x.nbytes == x.untyped_storage().nbytes()
