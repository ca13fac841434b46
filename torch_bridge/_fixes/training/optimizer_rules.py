"""From the options of each of torch's optimizers to the settings of its rule.

Each function takes the parameters, gradients and state as columns, and then the counts of steps.
A count on the host includes this step. Numbers are worked out in float64.
"""

import math
from typing import Any

from torch_bridge._graph.groups import Tensors
from torch_bridge._graph.parameter_groups import Setting, Step, by_count
from torch_bridge._graph.splice import is_on_xla
from xla_ops.internal import optimizers

Columns = list[Tensors]


def adam_step(
    columns: Columns, counts: Tensors, *, beta1: float, beta2: float, decoupled: bool, **others: Any
) -> Step:
    settings, options = _with_rates(beta1, beta2, others), {"decoupled": decoupled}
    if is_on_xla(counts[0]):
        settings |= {"log_beta1": _log(beta1), "log_beta2": _log(beta2)}
        return Step(optimizers.adam_by_count, columns, settings, options, counts=counts)
    own = by_count(counts, lambda count: _biases(beta1, beta2, count))
    return Step(optimizers.adam, columns, settings, options, own)


def sgd_step(
    columns: Columns,
    lr: Setting,
    weight_decay: float,
    momentum: float,
    dampening: float,
    nesterov: bool,
    is_first_step: bool,
    **_: Any,
) -> Step:
    settings = {"lr": lr, "weight_decay": weight_decay}
    settings |= {"momentum": momentum, "undamped": 1 - dampening}
    options = {"nesterov": nesterov, "is_first_step": is_first_step}
    return Step(optimizers.sgd, columns, settings, options)


def adagrad_step(columns: Columns, counts: Tensors, *, lr_decay: float, **others: Any) -> Step:
    step = Step(optimizers.adagrad, columns, {**_common(others), "lr_decay": lr_decay}, {})
    if is_on_xla(counts[0]):
        return step._replace(counts=counts)
    return step._replace(own=by_count(counts, lambda count: {"step": count}))


def rmsprop_step(
    columns: Columns,
    counts: Tensors,
    *,
    alpha: float,
    momentum: float,
    centered: bool,
    **others: Any,
) -> Step:
    settings = {**_common(others), "alpha": alpha, "rate": 1 - alpha, "momentum": momentum}
    step = Step(optimizers.rmsprop, columns, settings, {"centered": centered}, takes_count=False)
    return step._replace(counts=counts) if is_on_xla(counts[0]) else step


def adadelta_step(columns: Columns, _counts: Tensors, *, rho: float, **others: Any) -> Step:
    return Step(optimizers.adadelta, columns, {**_common(others), "rho": rho, "rate": 1 - rho}, {})


def adamax_step(
    columns: Columns, counts: Tensors, *, beta1: float, beta2: float, **others: Any
) -> Step:
    settings = {**_common(others), "rate1": 1 - beta1, "beta2": beta2}
    own = by_count(counts, lambda count: {"bias1": 1 - beta1**count})
    return Step(optimizers.adamax, columns, settings, {}, own)


def nadam_step(
    columns: Columns,
    counts: Tensors,
    *,
    products: Tensors,
    beta1: float,
    beta2: float,
    momentum_decay: float,
    decoupled: bool,
    **others: Any,
) -> Step:
    """This also multiplies each of `products`, which are on the host, by the step's momentum."""

    def momentum(count: float) -> float:
        return beta1 * (1 - 0.5 * 0.96 ** (count * momentum_decay))

    def own(count: float, product: float) -> dict[str, float]:
        now, then = momentum(count), momentum(count + 1)
        shares = {
            "grad_share": (1 - now) / (1 - product),
            "mean_share": then / (1 - product * then),
        }
        return {"bias2": 1 - beta2**count, **shares}

    for product, count in zip(products, counts, strict=True):
        product.mul_(momentum(count.item()))
    settings, options = _with_rates(beta1, beta2, others), {"decoupled": decoupled}
    return Step(optimizers.nadam, columns, settings, options, by_count(counts, own, products))


def radam_step(
    columns: Columns, counts: Tensors, *, beta1: float, beta2: float, decoupled: bool, **others: Any
) -> Step:
    def own(count: float) -> dict[str, float]:
        biases, longest = _biases(beta1, beta2, count), 2 / (1 - beta2) - 1
        length = longest - 2 * count * beta2**count / biases["bias2"]
        if length <= 5:
            return {**biases, "rectifier": 0.0}
        ratio = (length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length)
        return {**biases, "rectifier": math.sqrt(ratio)}

    settings, options = _with_rates(beta1, beta2, others), {"decoupled": decoupled}
    return Step(optimizers.radam, columns, settings, options, by_count(counts, own))


def _common(options: dict[str, Any]) -> dict[str, Setting]:
    return {name: options[name] for name in ("lr", "weight_decay", "eps")}


def _with_rates(beta1: float, beta2: float, options: dict[str, Any]) -> dict[str, Setting]:
    return {**_common(options), "rate1": 1 - beta1, "rate2": 1 - beta2, "beta2": beta2}


def _biases(beta1: float, beta2: float, count: float) -> dict[str, float]:
    return {"bias1": 1 - beta1**count, "bias2": 1 - beta2**count}


def _log(beta: float) -> float:
    return math.log(beta) if beta else -math.inf
