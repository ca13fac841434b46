"""The CTC loss."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from jax import Array

from torch_bridge._dispatch.dtypes import WIDE_FLOATS
from torch_bridge._dispatch.examples import longs, with_gradient
from torch_bridge._dispatch.fix import Kernel, host_op
from torch_bridge._fixes.arguments import aten
from torch_bridge._graph.plans import spliced
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import xla
from xla_ops.internal import Paths

Lengths = Sequence[int] | torch.Tensor
_INTEGERS = (torch.int32, torch.int64)
# Up to this many labels, over all steps of all examples, padding costs too little to matter.
_FEW_LABELS = 2**22


def _example(x: torch.Tensor) -> torch.Tensor:
    log_probs = x[3].view(3, 1, 2).log_softmax(2)
    by_list = torch.ctc_loss(log_probs, longs(x, 1, 1), [3], [2])
    return by_list + F.ctc_loss(log_probs, longs(x, 1, 0)[None], longs(x, 2), longs(x, 1))


ctc_loss = host_op("ctc_loss", dtypes=WIDE_FLOATS, example=with_gradient(_example))


# Intercepted, because lengths in a list would be part of the signature, and change at each step.
@ctc_loss.wrap(aten._ctc_loss.default, aten._ctc_loss.Tensor)
def _ctc_loss(stock: Kernel, *values: Any) -> tuple[torch.Tensor, torch.Tensor]:
    log_probs, targets, input_lengths, target_lengths, blank, _zero_infinity = values
    if not _is_sound(log_probs, targets, input_lengths, target_lengths, blank):
        return stock(*values)
    return _forward(log_probs, *_on_device(log_probs, *values[1:4]), blank)


@ctc_loss.wrap(aten._ctc_loss_backward.default, aten._ctc_loss_backward.Tensor)
def _ctc_loss_backward(stock: Kernel, grad: torch.Tensor, *values: Any) -> torch.Tensor:
    log_probs, *integers, _loss, _log_alpha, blank, zero_infinity = values
    if not _is_sound(log_probs, *values[1:4], blank):
        return stock(grad, *values)
    return _backward(grad, log_probs, *_on_device(log_probs, *integers), blank, zero_infinity)


def _is_sound(log_probs: torch.Tensor, targets: torch.Tensor, *rest: Any) -> bool:
    """What is not goes to the host, where the CPU names the fault."""
    *all_lengths, blank = rest
    if not (is_on_xla(log_probs) and log_probs.ndim == 3 and log_probs.numel() and targets.numel()):
        return False
    if log_probs.dtype not in WIDE_FLOATS or targets.dtype not in _INTEGERS:
        return False
    if log_probs.dtype == torch.float64 and xla.platform() == "tpu":
        return False
    time, batch, classes = log_probs.shape
    if targets.shape[:-1] not in ((), (batch,)) or not (targets.ndim and 0 <= blank < classes):
        return False
    limits = (time, max), (targets.shape[-1], sum if targets.ndim == 1 else max)
    return all(_fit(x, batch, *limit) for x, limit in zip(all_lengths, limits, strict=True))


def _fit(lengths: Lengths, batch: int, limit: int, extent: Any) -> bool:
    if isinstance(lengths, torch.Tensor):
        if lengths.numel() != batch or lengths.dtype not in _INTEGERS:
            return False
        if is_on_xla(lengths):
            return True
        lengths = lengths.flatten().tolist()
    return len(lengths) == batch and min(lengths) >= 0 and extent(lengths) <= limit


def _on_device(log_probs: torch.Tensor, targets: torch.Tensor, *lengths: Lengths) -> list[Any]:
    # Targets that are still to be computed have put their shape into the graph already.
    if not (is_on_xla(targets) and xla.pending([targets])):
        targets = _padded(targets.cpu(), *log_probs.shape[:2])
    return [
        x if is_on_xla(x) else xla.upload(torch.as_tensor(x, device="cpu"), log_probs.device)
        for x in (targets, *lengths)
    ]


def _padded(targets: torch.Tensor, time: int, batch: int) -> torch.Tensor:
    """`targets` in a shape that the next batch's will have too, so that nothing recompiles."""
    size = targets.shape[-1]
    if targets.ndim == 1:
        return F.pad(targets, (0, -size % (batch * time)), value=-1)
    width = time  # a target that is longer than the time has no path, and is cut
    while width // 2 >= max(size, time // 8) and batch * time * width > _FEW_LABELS:
        width //= 2
    return F.pad(targets, (0, width - size), value=-1)


def _ctc(x: Array, targets: Array, steps: Array, labels: Array, blank: int) -> tuple[Array, Array]:
    losses, reached = Paths.of(len(x), targets, steps, labels, blank).forward(x)
    return losses, reached.swapaxes(0, 1)


def _ctc_backward(
    grad: Array, x: Array, targets: Array, steps: Array, labels: Array, blank: int, zero: bool
) -> Array:
    return Paths.of(len(x), targets, steps, labels, blank).gradient(grad, x, zero)


_forward = spliced(_ctc, static=["blank"])
_backward = spliced(_ctc_backward, static=["blank", "zero"])
