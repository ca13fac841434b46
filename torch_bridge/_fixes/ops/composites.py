"""Ops that torch makes of many others, traced as one node, with one more for their gradients.

The node holds what the parts trace, so the compiler gets the same program for less host time.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from torch_bridge._dispatch.dtypes import FLOATS
from torch_bridge._dispatch.examples import longs, with_gradient
from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._dispatch.rules import choice_of_fixes
from torch_bridge._fixes.arguments import aten
from torch_bridge._fixes.tensors.value_checks import checked_labels
from torch_bridge._graph.plans import remember
from torch_bridge._graph.recordings import Recording, can_record, record
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import recording, xla
from torch_bridge._runtime.dispatcher import OpOverload, name_of

Keys = torch.DispatchKeySet
_KEY, _MAX_RECORDINGS = "AutogradXLA", 4096
_recordings: dict[Hashable, Recording | None] = {}


def _one_node(name: str, fn: Callable[[torch.Tensor], torch.Tensor], node: str = "") -> Fix:
    def example(x: torch.Tensor) -> tuple[Any, bool]:
        is_one = not is_on_xla(x) or f"xla_ops::{node or name}" in xla.graph_text([fn(x[3] / 4)])
        return with_gradient(fn)(x[3] / 4), is_one

    return Fix(
        name,
        "traces it and its gradient as many ops, which is slow",
        dtypes=FLOATS,
        needs=("donation",),  # for the copies that the gradient keeps
        example=example,
    )


linear = _one_node("linear", lambda x: F.linear(x.view(1, 2, 3), x.view(2, 3), x[:2]))
attention = _one_node(
    "attention",
    lambda x: F.scaled_dot_product_attention(x.view(1, 3, 2), x.view(1, 3, 2), x.view(1, 3, 2)),
    "scaled_dot_product_attention",
)
cross_entropy = _one_node("cross_entropy", lambda x: F.cross_entropy(x.view(2, 3), longs(x, 0, 2)))


@linear.wrap(aten.linear.default, key=_KEY)
def _linear(op: OpOverload, stock: Kernel, keys: Keys, *tensors: Any) -> torch.Tensor:
    recorded = _recording_of(op, stock, keys, tensors)
    if recorded is None:
        return stock(keys, *tensors)
    recording.count_product()
    return recorded(*tensors)


@attention.wrap(aten.scaled_dot_product_attention.default, key=_KEY)
def _attention(op: OpOverload, stock: Kernel, keys: Keys, *values: Any) -> torch.Tensor:
    tensors, (dropout_p, *_) = values[:4], values[4:]
    backends = torch.backends.cuda  # its switches hold for every device
    settings = backends.math_sdp_enabled(), backends.fp16_bf16_reduction_math_sdp_allowed()
    by_parts = dropout_p or torch.is_autocast_enabled("xla")  # only without the fix `autocast`
    recorded = None if by_parts else _recording_of(op, stock, keys, tensors, values[4:], settings)
    if recorded is None:
        return stock(keys, *values)
    recording.count_product()
    return recorded(*(_kept(x, recorded) for x in tensors))


@cross_entropy.wrap(aten.cross_entropy_loss.default, key=_KEY)
def _cross_entropy(
    op: OpOverload, stock: Kernel, keys: Keys, self: Any, target: Any, weight: Any, *options: Any
) -> torch.Tensor:
    _reduction, ignore_index, label_smoothing = options
    # Smoothing counts the labels by `masked_select`, and probabilities are few ops.
    takes_labels = target.dtype == torch.int64 and not label_smoothing
    tensors = self, target, weight
    recorded = _recording_of(op, stock, keys, tensors, options) if takes_labels else None
    if recorded is None:
        return stock(keys, *tensors, *options)
    return recorded(_kept(self, recorded), checked_labels(self, target, ignore_index), weight)


def _kept(x: torch.Tensor | None, recorded: Recording) -> torch.Tensor | None:
    """The parts save only what they compute from `x`, so the program may go on to write to it."""
    return x.clone() if x is not None and recorded.wanted else x


def _recording_of(
    op: OpOverload,
    stock: Kernel,
    keys: Keys,
    tensors: Sequence[torch.Tensor | None],
    options: Sequence[Any] = (),
    settings: Hashable = None,
) -> Recording | None:
    """None where the op must run as its parts."""
    if recording.must_see_parts():
        return None
    stored = xla.element_type_reader()
    try:
        forms = [
            x if x is None else (stored(x), x.dtype, x.shape, x.requires_grad) for x in tensors
        ]
        context = choice_of_fixes(), xla.matmul_precision(), torch.is_grad_enabled(), settings
        key = id(op), keys.raw_repr(), *forms, *options, context  # the keys tell of every mode
        return _recordings[key]
    except KeyError:
        pass
    except (TypeError, RuntimeError):  # a size is no plain number, or a tensor is not the device's
        return None
    if not can_record():
        return None
    parts = functools.partial(_with_options, functools.partial(stock, keys), options)
    recorded = record(name_of(op), parts, tensors) if _stays_on_device(tensors) else None
    return remember(_recordings, key, recorded, _MAX_RECORDINGS)


def _with_options(fn: Kernel, options: Sequence[Any], *tensors: Any) -> torch.Tensor:
    return fn(*tensors, *options)


def _stays_on_device(tensors: Sequence[torch.Tensor | None]) -> bool:
    """A part that ran on the host would read a stand-in, which has no data."""
    given = [x for x in tensors if x is not None]
    dtypes = {x.dtype for x in given} - {torch.bool, torch.int64}
    return dtypes == {given[0].dtype} <= {*FLOATS} and all(x.numel() for x in given)
