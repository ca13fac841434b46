"""Operators under PyTorch's modes and transforms, and those that take no tensor."""

import random
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from ..cells import Column, Trial
from ..opinfo import OpInfo
from ..placement import Place, device_of, is_float_tensor, on_host, placed
from ..refusals import refusable
from . import distributions, indexing
from .derivatives import differentiate, uneven_weights
from .operators import (
    SAMPLES,
    VALUES_ONLY,
    Call,
    defined_operators,
    has_gradient,
    name_of,
    operators,
    samples,
    some,
    supports,
    takes_float32,
)

FACTORIES = re.compile(r"(arange|(lin|log)space|eye|full|ones|zeros|tri[lu]_indices|signal\..*)$")
# The operators that the CPU's autocast runs in bfloat16.
LOWER_PRECISION = re.compile(
    r"(mm|bmm|matmul|addmm|addbmm|baddbmm|einsum|tensordot|linalg.vecdot"
    r"|nn.functional.(conv.*|linear|prelu|scaled_dot_product_attention))$"
)


def factories(op: OpInfo, rng: random.Random) -> Iterator[Trial]:
    """Tensors made on the device. `arange` also gets steps that a float cannot hold exactly."""
    for dtype in (torch.float32, torch.bfloat16, torch.int64):
        if not supports(op, dtype):
            continue
        calls = some(list(map(Call.of, op.sample_inputs("cpu", dtype))), 2 * SAMPLES, rng)
        if op.name == "arange" and dtype == torch.float32:
            calls += [Call((0, 1, 1 / rng.randint(3, 100)), {}) for _ in range(4 * SAMPLES)]
        for call in calls:
            yield Trial(str(dtype), dtype, partial(_made_on_device, op, call))


def _made_on_device(op: OpInfo, call: Call, place: Place) -> Any:
    return op(*placed(call.args, place), **{**call.kwargs, "device": device_of(place)})


def inference(op: OpInfo, rng: random.Random) -> Iterator[Trial]:
    """Under `inference_mode`, on tensors made outside it, as a model's parameters are."""
    for call in some(samples(op, torch.float32), 1, rng):
        yield Trial("inference", torch.float32, partial(_in_inference_mode, op, call))


def _in_inference_mode(op: OpInfo, call: Call, place: Place) -> Any:
    args, kwargs = placed(call, place)
    with torch.inference_mode():
        return on_host(_specified_part(op, op(*args, **kwargs)))


def autocast(op: OpInfo, rng: random.Random) -> Iterator[Trial]:
    """A float32 operand beside bfloat16 ones, under bfloat16 autocast."""
    for call in some(samples(op, torch.float32), SAMPLES, rng):
        yield Trial("autocast", torch.bfloat16, partial(_under_autocast, op, call), sums=True)


def _under_autocast(op: OpInfo, call: Call, place: Place) -> torch.Tensor:
    (first, *rest), kwargs = placed(call, place)
    with torch.autocast(device_of(place).type, dtype=torch.bfloat16):
        rest = tree_map(lambda leaf: leaf.bfloat16() if is_float_tensor(leaf) else leaf, rest)
        return op(first, *rest, **kwargs).bfloat16()


def func(op: OpInfo, rng: random.Random) -> Iterator[Trial]:
    """`torch.func`'s vmap, jacrev and jvp in the first argument."""
    calls = [call for call in samples(op, torch.float32, 3, 40) if torch.is_tensor(call.args[0])]
    for call in some(calls, 1, rng):
        for transform in ("vmap", "jacrev", "jvp"):
            run = partial(_transformed, transform, op, call)
            yield Trial(transform, torch.float32, run, sums=True)


def _transformed(transform: str, op: OpInfo, call: Call, place: Place) -> Any:
    (x, *rest), kwargs = placed(call, place)

    def function(x: torch.Tensor) -> torch.Tensor:
        return tree_leaves(refusable(op.op, x, *rest, **kwargs))[0]

    if transform == "vmap":
        return torch.func.vmap(function)(torch.stack([x, x]))
    if transform == "jacrev":
        return torch.func.jacrev(lambda x: function(x).flatten()[:3])(x)
    return torch.func.jvp(function, (x,), (uneven_weights(x, place),))


def compiled(op: OpInfo, rng: random.Random) -> Iterator[Trial]:
    """`torch.compile(backend="openxla")`, forward and backward. The CPU runs eagerly."""
    for call in some(samples(op, torch.float32), 1, rng):
        yield Trial("compiled", torch.float32, partial(_compiled_for_xla, op, call), sums=True)


def _compiled_for_xla(op: OpInfo, call: Call, place: Place) -> Any:
    args, kwargs = placed(call, place)
    inputs = [args[0].requires_grad_()] if has_gradient(op) and is_float_tensor(args[0]) else []

    def function(*args: Any) -> Any:
        return op.op(*args, **kwargs)

    if device_of(place).type == "xla":
        torch._dynamo.reset()
        function = torch.compile(function, backend="openxla")
    result = _specified_part(op, refusable(function, *args))
    return result, differentiate(result, inputs, place) if inputs else []


def _specified_part(op: OpInfo, result: Any) -> Any:
    return result[0] if op.name in VALUES_ONLY and isinstance(result, tuple) else result


def _movable(wanted: Callable[[OpInfo], Any]) -> dict[str, OpInfo]:
    """Leaves out `tensor_split`, whose indices have to live on the CPU."""
    return defined_operators(lambda op: op.name != "tensor_split" and wanted(op))


COLUMNS = {
    "indexing": indexing.COLUMN,
    "factories": Column(operators(lambda op: FACTORIES.match(name_of(op))), factories),
    "random": distributions.COLUMN,
    "inference": Column(_movable(takes_float32), inference),
    "autocast": Column(
        _movable(lambda op: takes_float32(op) and LOWER_PRECISION.match(op.name)), autocast
    ),
    "func": Column(_movable(has_gradient), func),
    "compiled": Column(_movable(takes_float32), compiled),
}
