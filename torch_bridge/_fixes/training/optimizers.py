"""Optimizers that take the step of a whole group of parameters as one node of the graph."""

import functools
import math
from typing import Any

import torch

from torch_bridge._dispatch.dtypes import FLOATS
from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._graph.parameter_groups import (
    Setting,
    Tensors,
    is_step_pending,
    shares_memory,
    step_group,
)
from torch_bridge._graph.splice import is_downcasting, is_on_xla
from torch_bridge._runtime import state, targets, xla
from torch_bridge._runtime.dispatcher import is_tracing_without_data
from xla_ops.internal import optimizers

aten = torch.ops.aten
# torch cannot functionalize these ops: it fails on an empty list of state, or wants a meta kernel.
_KEY = "Functionalize"
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def _example(x: torch.Tensor) -> torch.Tensor:
    weight = x[3].clone().requires_grad_()
    weight.grad = x[2].clone()
    torch.optim.AdamW([weight], lr=0.5, fused=True).step()
    return weight.detach()


fused = Fix(
    "fused_optimizers",
    "refuses `fused=True` in Adam, AdamW, SGD and Adagrad",
    dtypes=FLOATS,
    example=_example,
)


@fused.wrap(targets.FUSED_DEVICES)
def _supported_devices(stock: Kernel) -> list[str]:
    return [*stock(), "xla"]


@fused.wrap(targets.FUSED_ADAM, targets.FUSED_ADAGRAD)
def _counting_on_host(stock: Kernel, *lists: Any, **options: Any) -> None:
    """On the device, a count would stop at 256 in bfloat16, and rise only once if listed twice."""
    params, *_, steps = lists
    if torch.compiler.is_compiling() or not any(map(is_on_xla, params)):
        return stock(*lists, **options)
    if len(set(map(id, steps))) == len(steps) and not is_downcasting():
        return stock(*lists, **options)
    _move_to_host(steps)
    # torch would take a skipped step off the counts on the device.
    if (found_inf := options.get("found_inf")) is not None:
        if found_inf.item():
            return None
        options["found_inf"] = None
    return stock(*lists, **options)


def _move_to_host(steps: Tensors) -> None:
    if held := list({id(step): step for step in steps if is_on_xla(step)}.values()):
        for step, count in zip(held, xla.to_host(held), strict=True):
            state.take_contents(step, count.clone())


@fused.wrap("torch.optim.Optimizer.load_state_dict")
def _load_state_dict(stock: Kernel, self: torch.optim.Optimizer, state_dict: Any) -> None:
    """torch moves the counts of a fused optimizer to the device, which would round them."""
    params = [param for group in self.param_groups for param in group["params"]]
    if not (any(map(is_on_xla, params)) and is_downcasting()):
        return stock(self, state_dict)
    loaded: list[Any] = []  # as the user's own hooks leave it
    with self.register_load_state_dict_pre_hook(lambda _, final: loaded.append(final)):
        stock(self, state_dict)
    for group, saved in zip(self.param_groups, loaded[0]["param_groups"], strict=True):
        for param, key in zip(group["params"], saved["params"], strict=True):
            count = loaded[0]["state"].get(key, {}).get("step")
            if group.get("fused") and torch.is_tensor(count) and count.is_cpu:
                self.state[param]["step"] = count.to(torch.float32, copy=True)
    return None


def _traces_as_one_node(x: torch.Tensor) -> tuple[torch.Tensor, bool]:
    weight = x[3].clone().requires_grad_()
    weight.grad = x[2].clone()
    torch.optim.AdamW([weight], lr=0.5).step()
    return weight.detach(), not is_on_xla(x) or "fused_adam" in xla.graph_text([weight])


adam = Fix(
    "adam",
    "traces some ten ops for each parameter of a plain Adam or AdamW, which is slow",
    dtypes=(torch.float32,),
    example=_traces_as_one_node,
)


@adam.wrap(targets.PLAIN_ADAM)
def _plain_adam(stock: Kernel, *lists: Any, **options: Any) -> None:
    """Only in float32, where the CPU's loop and its fused kernel round alike."""
    params, grads, *_, steps = lists
    scales = [options[name] for name in ("lr", "beta1", "beta2", "weight_decay", "eps")]
    if (
        torch.compiler.is_compiling()
        or options["capturable"]
        or options["differentiable"]
        or not params
        or any(isinstance(scale, torch.Tensor) for scale in scales)
        or not all(_is_plain(x) and x.device == params[0].device for x in (*params, *grads))
        or shares_memory(lists)
    ):
        return stock(*lists, **options)
    _move_to_host(steps)  # where `map_location` has taken them away, so a resumed run rounds alike
    aten._foreach_add_(steps, 1)
    values: list[Any] = [*lists, *scales, options["amsgrad"], options["maximize"], None, None]
    _adam(options["decoupled_weight_decay"], *values)
    return torch.autograd.graph.increment_version(params)


def _is_plain(x: torch.Tensor) -> bool:
    return type(x) in _PLAIN and x.dtype == torch.float32 and is_on_xla(x)


@adam.wrap(targets.COMPUTE)
@fused.wrap(targets.COMPUTE)
def _sync_some(
    stock: Kernel,
    tensors: Tensors,
    devices: list[str],
    wait: bool = True,
    sync_xla_data: bool = True,
) -> None:
    """A compiled model computes only its own inputs, and would give away their old buffers.

    The rest of the group's step still needs those.
    """
    stock(tensors, devices, wait, sync_xla_data and not is_step_pending())


@fused.wrap(aten._fused_adam_.default, aten._fused_adam_.tensor_lr, key=_KEY)
def _fused_adam(stock: Kernel, *values: Any) -> None:
    _step(functools.partial(_adam, False), stock, values)


@fused.wrap(aten._fused_adamw_.default, aten._fused_adamw_.tensor_lr, key=_KEY)
def _fused_adamw(stock: Kernel, *values: Any) -> None:
    _step(functools.partial(_adam, True), stock, values)


@fused.wrap(aten._fused_sgd_.default, aten._fused_sgd_.tensor_lr, key=_KEY)
def _fused_sgd(stock: Kernel, *values: Any) -> None:
    _step(_sgd, stock, values)


@fused.wrap(aten._fused_adagrad_.default, aten._fused_adagrad_.tensor_lr, key=_KEY)
def _fused_adagrad(stock: Kernel, *values: Any) -> None:
    _step(_adagrad, stock, values)


def _step(ours: Kernel, stock: Kernel, values: tuple[Any, ...]) -> None:
    """torch.compile and `torch.func` reach this key too, with tensors of any device."""
    is_ours = any(map(is_on_xla, values[0])) and not is_tracing_without_data()
    (ours if is_ours else stock)(*values)


def _adam(
    decoupled: bool,
    self: Tensors,
    grads: Tensors,
    exp_avgs: Tensors,
    exp_avg_sqs: Tensors,
    max_exp_avg_sqs: Tensors,
    state_steps: Tensors,
    lr: Setting,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    grad_scale: torch.Tensor | None,
    found_inf: torch.Tensor | None,
) -> None:
    columns = [self, grads, exp_avgs, exp_avg_sqs, *([max_exp_avg_sqs] if amsgrad else [])]
    settings: dict[str, Setting] = {
        "lr": lr,
        "weight_decay": weight_decay,
        "eps": eps,
        "rate1": 1 - beta1,
        "rate2": 1 - beta2,
        "beta2": beta2,
        "log_beta1": math.log(beta1) if beta1 else -math.inf,
        "log_beta2": math.log(beta2) if beta2 else -math.inf,
        "grad_scale": grad_scale,
        "found_inf": found_inf,
    }
    step_group(
        optimizers.adam, columns, state_steps, settings, maximize=maximize, decoupled=decoupled
    )


def _sgd(
    self: Tensors,
    grads: Tensors,
    momentum_buffer_list: Tensors,
    weight_decay: float,
    momentum: float,
    lr: Setting,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    grad_scale: torch.Tensor | None,
    found_inf: torch.Tensor | None,
) -> None:
    columns = [self, grads, *([momentum_buffer_list] if momentum else [])]
    settings: dict[str, Setting] = {
        "lr": lr,
        "weight_decay": weight_decay,
        "momentum": momentum,
        "undamped": 1 - dampening,
        "grad_scale": grad_scale,
        "found_inf": found_inf,
    }
    options = {"maximize": maximize, "nesterov": nesterov, "is_first_step": is_first_step}
    step_group(optimizers.sgd, columns, None, settings, **options)


def _adagrad(
    self: Tensors,
    grads: Tensors,
    state_sums: Tensors,
    state_steps: Tensors,
    lr: Setting,
    lr_decay: float,
    weight_decay: float,
    eps: float,
    maximize: bool,
    grad_scale: torch.Tensor | None,
    found_inf: torch.Tensor | None,
) -> None:
    settings: dict[str, Setting] = {
        "lr": lr,
        "lr_decay": lr_decay,
        "weight_decay": weight_decay,
        "eps": eps,
        "grad_scale": grad_scale,
        "found_inf": found_inf,
    }
    columns = [self, grads, state_sums]
    step_group(optimizers.adagrad, columns, state_steps, settings, maximize=maximize)
