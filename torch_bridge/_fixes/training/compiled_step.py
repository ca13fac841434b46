"""What follows the loss in a training step, under torch.compile.

torch.compile puts each parameter's update in a graph and copies the results back one by one, and
leaves GradScaler and fused optimizers to be traced at each step. We keep all these calls out of its
graphs. Each is one node of ours, which here runs at once as a program, so nothing is traced.
"""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import optim

from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._fixes.arguments import aten
from torch_bridge._fixes.modes.compile import compiled_on_device
from torch_bridge._graph import dtypes, groups
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import amp, frames, targets, xla
from torch_bridge._runtime.frames import frame_compiler, passed_over, uncompiled
from xla_ops.internal import gradients

# AdamW has Adam's step.
_OPTIMIZERS = [optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.NAdam, optim.RAdam]
_OPTIMIZERS += [optim.RMSprop, optim.SGD]


def _example(x: torch.Tensor) -> tuple[torch.Tensor, bool]:
    weight = x[3].clone().requires_grad_()
    weight.grad = x[2].clone()
    optimizer = optim.SGD([weight], lr=0.5, fused=True)
    compiled_on_device(lambda: optimizer.step(), x)()
    is_traced = is_on_xla(x) and bool(xla.pending([weight]))
    return weight.detach(), is_traced


def _hook_steps() -> contextlib.ExitStack:
    with contextlib.ExitStack() as undo:
        for kind in _OPTIMIZERS:
            undo.enter_context(frames.around_step(kind, _hooked_step))
        return undo.pop_all()


# Its hooks must see a call before those of `clip_grad` and `grad_scaler`, so its name comes later.
step_under_compile = Fix(
    "step_under_compile",
    "under `torch.compile`, each step still traces `GradScaler`, a fused optimizer and the start "
    "of the backward pass",
    dtypes=(torch.float32,),
    needs=("adam", "clip_grad", "fused_optimizers", "grad_scaler", "optimizer_loops"),
    example=_example,
    while_on=_hook_steps,
)


@uncompiled
def _at_once(stock: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    with groups.at_once():
        return stock(*args, **kwargs)


def _hooked_step(body: Kernel) -> Kernel:
    @passed_over
    def step(self: optim.Optimizer, closure: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            frames.end_graph()  # as torch's own step has just done
        elif (compiler := frame_compiler()) is not None and _is_served(self):
            return _step_at_once(body, self, closure, compiler)
        return body(self, closure)

    return step


def _parameters(optimizer: optim.Optimizer) -> list[torch.Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


@uncompiled
def _is_served(optimizer: optim.Optimizer) -> bool:
    return not torch.is_grad_enabled() and groups.are_plain(_parameters(optimizer))


@uncompiled
def _step_at_once(body: Kernel, optimizer: optim.Optimizer, closure: Any, compiler: Any) -> Any:
    if closure is not None:
        closure = functools.partial(frames.call_compiled, compiler, closure)
    loss = _at_once(body, optimizer, closure)
    # Where torch's loop has served, the next compiled call would compute only the parameters.
    if traced := xla.pending(_parameters(optimizer)):
        state = [x for own in optimizer.state.values() for x in own.values() if is_on_xla(x)]
        xla.compute([*traced, *state])
    return loss


@step_under_compile.wrap("torch.nn.utils.clip_grad_norm_", "torch.nn.utils.clip_grad_value_")
@passed_over
def _clip(
    stock: Kernel, parameters: torch.Tensor | Iterable[torch.Tensor], *args: Any, **kwargs: Any
) -> Any:
    if torch.compiler.is_dynamo_compiling() or frame_compiler() is not None:
        parameters = _listed(parameters)
        if parameters and parameters[0].device.type == "xla":
            if not torch.compiler.is_dynamo_compiling():
                return _at_once(stock, parameters, *args, **kwargs)
            if frames.may_end_graph():
                frames.end_graph()
    return stock(parameters, *args, **kwargs)


@uncompiled
def _listed(parameters: torch.Tensor | Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)


@step_under_compile.wrap(targets.FIRST_GRADIENTS)
@passed_over
def _first_gradients(stock: Kernel, outputs: Any, grads: Any, *args: Any, **kwargs: Any) -> Any:
    """torch would trace the 1 that a backward pass starts from, and then have to compute it."""
    if not torch.compiler.is_dynamo_compiling() and frame_compiler() is not None:
        grads = _with_ones(outputs, grads)
    return stock(outputs, grads, *args, **kwargs)


@uncompiled
def _with_ones(outputs: Any, grads: Any) -> Any:
    if not (len(outputs) == len(grads) == 1 and grads[0] is None and _is_plain_loss(outputs[0])):
        return grads
    one = torch.ones((), dtype=outputs[0].dtype, device="cpu")
    return (xla.upload(one, outputs[0].device),)


@uncompiled
def _is_plain_loss(x: Any, *others: torch.Tensor) -> bool:
    is_loss = isinstance(x, torch.Tensor) and x.requires_grad and not x.ndim
    return is_loss and groups.are_plain([x, *others]) and not xla.pending([x])


@uncompiled
def _scales_on_device(scaler: Any) -> bool:
    return scaler.is_enabled() and is_on_xla(amp.scale_of(scaler))


@step_under_compile.wrap("torch.amp.GradScaler.unscale_", "torch.amp.GradScaler.update")
@passed_over
def _use_scale(stock: Kernel, self: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        frames.end_graph()  # torch.compile traces none of GradScaler's methods
    elif frame_compiler() is not None and _scales_on_device(self):
        return _at_once(stock, self, *args, **kwargs)
    return stock(self, *args, **kwargs)


@step_under_compile.wrap("torch.amp.GradScaler.scale")
@passed_over
def _scale(stock: Kernel, self: Any, outputs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        frames.end_graph()
    elif (
        frame_compiler() is not None
        and _scales_on_device(self)
        and _is_plain_loss(outputs, scale := amp.scale_of(self))
    ):
        return _scaled(outputs, scale, torch.promote_types(outputs.dtype, scale.dtype))
    return stock(self, outputs)


@uncompiled
def _scaled(x: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return _Scaled.apply(x, scale, dtype)


class _Scaled(torch.autograd.Function):
    """`(x * scale).to(dtype)`, computed at once in both passes."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        ctx.save_for_backward(scale)
        ctx.dtype = x.dtype
        with groups.at_once():
            options = dtypes.from_torch(dtype)
            return groups.update("scale", gradients.scale, [x, scale], [], [], options)[0]

    @staticmethod
    @uncompiled
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        [scale] = ctx.saved_tensors
        return _scaled(grad, scale, ctx.dtype), None, None


@step_under_compile.wrap("torch.amp.GradScaler.step")
@passed_over
def _scaler_step(stock: Kernel, self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        frames.end_graph()
    elif frame_compiler() is not None and not (args or kwargs) and _steps_fused(self, optimizer):
        return _at_once(amp.step_fused, self, optimizer)
    return stock(self, optimizer, *args, **kwargs)


@uncompiled
def _steps_fused(scaler: Any, optimizer: Any) -> bool:
    is_torchs = type(optimizer) in (*_OPTIMIZERS, optim.AdamW) and _scales_on_device(scaler)
    return (
        is_torchs
        and amp.may_step_fused(scaler, optimizer)
        and groups.are_plain([*_parameters(optimizer), amp.scale_of(scaler)])
        and any(param.grad is not None for param in _parameters(optimizer))
    )


@step_under_compile.wrap(aten._amp_update_scale_.default, key="Functionalize")
def _update_scale(
    stock: Kernel,
    self: torch.Tensor,
    growth_tracker: torch.Tensor,
    found_inf: torch.Tensor,
    scale_growth_factor: float,
    scale_backoff_factor: float,
    growth_interval: int,
) -> torch.Tensor:
    tensors, factors = (
        [self, growth_tracker, found_inf],
        [scale_growth_factor, scale_backoff_factor],
    )
    if not (groups.is_at_once() and groups.are_plain([self, found_inf])):
        return stock(*tensors, *factors, growth_interval)
    update = gradients.update_scale
    groups.update("update_scale", update, tensors, factors, tensors[:2], growth_interval)
    return self
