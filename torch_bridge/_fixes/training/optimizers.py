"""Optimizers with `fused=True`, which take the step of a whole group as one node of the graph."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_bridge._dispatch.dtypes import FLOATS
from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._fixes.training.optimizer_rules import adagrad_step, adam_step, sgd_step
from torch_bridge._graph import groups
from torch_bridge._graph.groups import Tensors
from torch_bridge._graph.parameter_groups import (
    Setting,
    Step,
    move_to_host,
    shares_memory,
    take,
)
from torch_bridge._graph.splice import is_downcasting, is_on_xla
from torch_bridge._runtime import targets, xla
from torch_bridge._runtime.dispatcher import is_tracing_without_data

aten = torch.ops.aten
# torch cannot functionalize these ops: it fails on an empty list of state, or wants a meta kernel.
_KEY = "Functionalize"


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


@fused.wrap(targets.FUSED_ADAM)
def _fused_adam_group(stock: Kernel, *lists: Any, **options: Any) -> None:
    params, grads, means, squares, peaks, counts = lists
    columns = [params, grads, means, squares, *([peaks] if options["amsgrad"] else [])]
    if not _counts_in_node(columns, counts, options):
        return _counting_apart(stock, *lists, **options)
    step = adam_step(columns, counts, decoupled=options["decoupled_weight_decay"], **options)
    return take(_scaled(step, **options), maximize=options["maximize"], fused=True, counting=True)


@fused.wrap(targets.FUSED_ADAGRAD)
def _fused_adagrad_group(stock: Kernel, *lists: Any, **options: Any) -> None:
    *columns, counts = lists
    if not _counts_in_node(columns, counts, options):
        return _counting_apart(stock, *lists, **options)
    step = _scaled(adagrad_step(columns, counts, **options), **options)
    return take(step, maximize=options["maximize"], fused=True, counting=True)


def _counts_in_node(columns: list[Tensors], counts: Tensors, options: dict[str, Any]) -> bool:
    """torch would trace an op or two for each count."""
    return (
        not options["differentiable"]
        and all(len(column) == len(counts) for column in columns)
        and groups.are_plain([x for column in (*columns, counts) for x in column])
        and not shares_memory([*columns, counts], unscales=options["grad_scale"] is not None)
        and not is_downcasting()
    )


def _counting_apart(stock: Kernel, *lists: Any, **options: Any) -> None:
    """On the device, a count would stop at 256 in bfloat16, and rise only once if listed twice."""
    params, *_, steps = lists
    if torch.compiler.is_compiling() or not any(map(is_on_xla, params)):
        return stock(*lists, **options)
    if len(set(map(id, steps))) == len(steps) and not is_downcasting():
        return stock(*lists, **options)
    move_to_host(steps)
    # torch would take a skipped step off the counts on the device.
    if (found_inf := options.get("found_inf")) is not None:
        if found_inf.item():
            return None
        options["found_inf"] = None
    return stock(*lists, **options)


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


@fused.wrap(targets.COMPUTE)
def keep_buffers(
    stock: Kernel,
    tensors: Tensors,
    devices: list[str],
    wait: bool = True,
    sync_xla_data: bool = True,
) -> None:
    """A compiled model computes only its own inputs, and would give away their old buffers.

    The rest of the group's step still needs those.
    """
    if sync_xla_data and groups.has_updated() and xla.leaves_some_pending(tensors):
        sync_xla_data = False
    stock(tensors, devices, wait, sync_xla_data)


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
    make = functools.partial(
        adam_step,
        lr=lr,
        beta1=beta1,
        beta2=beta2,
        weight_decay=weight_decay,
        eps=eps,
        decoupled=decoupled,
    )
    _take_fused(make, columns, state_steps, maximize, grad_scale, found_inf)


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
    def make(columns: list[Tensors], _counts: Tensors) -> Step:
        return sgd_step(columns, lr, weight_decay, momentum, dampening, nesterov, is_first_step)

    columns = [self, grads, *([momentum_buffer_list] if momentum else [])]
    _take_fused(make, columns, None, maximize, grad_scale, found_inf)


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
    make = functools.partial(
        adagrad_step, lr=lr, lr_decay=lr_decay, weight_decay=weight_decay, eps=eps
    )
    _take_fused(make, [self, grads, state_sums], state_steps, maximize, grad_scale, found_inf)


def _take_fused(
    make: Callable[[list[Tensors], Tensors], Step],
    columns: list[Tensors],
    counts: Tensors | None,
    maximize: bool,
    grad_scale: torch.Tensor | None,
    found_inf: torch.Tensor | None,
) -> None:
    sizes = [len(tensors) for tensors in (columns if counts is None else [*columns, counts])]
    if len(set(sizes)) > 1:
        raise RuntimeError(f"a fused optimizer needs lists of one length, got lengths {sizes}")
    tensors = [tensor for column in columns for tensor in column]
    if not all(map(is_on_xla, tensors)):
        raise RuntimeError(
            "a fused optimizer needs its parameters, gradients and state on one device, got "
            f"{sorted({str(tensor.device) for tensor in tensors})}"
        )
    counts = counts or []
    if any(map(is_on_xla, counts)):
        counts = [x if is_on_xla(x) else xla.upload(x, tensors[0].device) for x in counts]
    parts = [slice(None)]
    if shares_memory(columns, unscales=grad_scale is not None):
        # As on the CPU, each parameter sees what was written for those before it.
        parts = [slice(index, index + 1) for index in range(sizes[0])]
    for part in parts:
        step = make([column[part] for column in columns], counts[part])
        take(_scaled(step, grad_scale, found_inf), maximize=maximize, fused=True)


def _scaled(step: Step, grad_scale: Setting, found_inf: Setting, **_: Any) -> Step:
    return step._replace(
        settings={**step.settings, "grad_scale": grad_scale, "found_inf": found_inf}
    )
