"""`torch.utils.checkpoint`, which needs a `torch.xla` module that does not exist.

torch keeps the CPU's state, and we wrap the checkpointed function to keep the device's.
"""

import contextvars
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint

from torch_bridge._dispatch.examples import with_gradient
from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._runtime import state, targets, xla
from torch_bridge._runtime.dispatcher import is_functional, is_tracing_without_data, tree_leaves

checkpoint = Fix(
    "checkpoint",
    "`torch.utils.checkpoint` fails, and so does `gradient_checkpointing=True`",
    dtypes=(torch.float32,),
    example=with_gradient(
        lambda x: torch.utils.checkpoint.checkpoint(torch.sin, x[3], use_reentrant=False)
    ),
    while_on=lambda: state.around_checkpoint(_checkpoint),
)

# Code that uses the parts of `checkpoint` directly would not replay the device's draws.
_is_ours = contextvars.ContextVar("in_checkpoint", default=False)


@checkpoint.wrap(targets.CHECKPOINT_DEVICE)
def _infer_device_type(stock: Kernel, *args: Any) -> str:
    kind = stock(*args)
    return "cpu" if kind == "xla" and _is_ours.get() else kind


def _checkpoint(stock: Kernel, /, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    token = _is_ours.set(True)
    try:
        # The function may hold XLA tensors even if it is given none.
        if is_tracing_without_data() or not state.devices_are_chosen():
            return stock(function, *args, **kwargs)
        segment = _Segment(function, kwargs.get("preserve_rng_state", True))
        result = stock(segment, *args, **kwargs)
    finally:
        _is_ours.reset(token)
    for output in _device_tensors(result):
        if output.grad_fn is not None:
            output.register_hook(segment.cotangents.note)
    return result


def _device_tensors(tree: Any) -> list[torch.Tensor]:
    plain = (torch.Tensor, torch.nn.Parameter)
    found = {id(x): x for x in tree_leaves(tree) if type(x) in plain and x.is_xla}
    return list(filter(is_functional, found.values()))


class _Cotangents(list[torch.Tensor]):
    """The gradients that have reached a segment's outputs in this backward pass."""

    def note(self, gradient: torch.Tensor) -> None:
        self.append(gradient)
        state.after_backward(self.clear)  # `sync()` would compute and keep any that is left


class _Segment:
    """A checkpointed function. Each call after the first recomputes the first."""

    def __init__(self, function: Callable[..., Any], replays_draws: bool) -> None:
        self.cotangents = _Cotangents()
        self._function = function
        self._has_run = False
        self._autocast = torch.get_autocast_dtype("xla"), torch.is_autocast_enabled("xla")
        self._replays_draws = replays_draws
        self._seeds: dict[str, int | None] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        inputs = _device_tensors((args, kwargs))
        if not self._has_run:
            self._has_run = True
            if self._replays_draws:
                devices = {str(x.device) for x in inputs} or state.local_devices()
                # Setting a seed also decides the draws after a `sync()`, or of a compiled function.
                self._seeds = {device: state.restart_draws(device) for device in devices}
            return self._function(*args, **kwargs)
        if inputs:
            # Or XLA would merge the two runs, or make the second early, and keep the activations.
            tied = _device_tensors((inputs, *self.cotangents))
            state.optimization_barrier([x for x in tied if x.device == inputs[0].device])
        self.cotangents.clear()
        with xla.fork_rng(self._seeds), torch.autocast("xla", *self._autocast):
            return self._function(*args, **kwargs)
