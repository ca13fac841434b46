"""Tensors that are made from numbers."""

from typing import Any

import torch

from torch_bridge._dispatch.blame import passing_on
from torch_bridge._dispatch.dtypes import FLOATS, INTEGERS
from torch_bridge._dispatch.fix import Fix, Kernel, host_op
from torch_bridge._dispatch.schema import positional
from torch_bridge._fixes.arguments import aten
from torch_bridge._graph.plans import spliced
from torch_bridge._graph.scalars import Number
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime.dispatcher import OpOverload
from xla_ops.internal import triangles

_triangle_of = spliced(triangles.indices, static=["count", "upper"])

arange = Fix(
    "arange",
    "adds up a fractional step, so that `arange(0, 1, 0.1)` has 11 elements",
    dtypes=FLOATS,
    example=lambda x: torch.arange(0, 1, 0.1, dtype=x.dtype, device=x.device),
)


@arange.wrap(aten.arange.start_out)
def _arange(
    stock: Kernel, start: float, end: float, step: float, out: torch.Tensor
) -> torch.Tensor:
    if all(isinstance(number, int) or number % 1 == 0 for number in (start, end, step)):
        return stock(start, end, step, out)
    # torch_xla too works the values out on the host, as a constant of the graph.
    values = torch.arange(start, end, step, dtype=out.dtype, device="cpu")
    return out.resize_(values.shape).copy_(values)


linspace = Fix(
    "linspace",
    "picks other integers than the CPU",
    dtypes=INTEGERS[1:],
    example=lambda x: torch.linspace(-3, 7, 7, dtype=x.dtype, device=x.device),
)


@linspace.wrap(aten.linspace.default)
def _linspace(
    stock: Kernel,
    start: Number,
    end: Number,
    steps: int,
    dtype: torch.dtype | None,
    layout: torch.layout | None,
    device: torch.device,
    pin_memory: bool | None,
) -> torch.Tensor:
    real = not isinstance(start + end, complex)
    if real and (dtype is None or dtype.is_floating_point):
        return stock(start, end, steps, dtype, layout, device, pin_memory)
    return torch.linspace(start, end, steps, dtype=dtype, device="cpu").to(device)


@linspace.wrap(
    *(
        getattr(op, bounds)
        for op in (aten.linspace, aten.logspace)
        for bounds in ("Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor")
    ),
    key="Functionalize",
)
def _for_the_host(op: OpOverload, stock: Kernel, start: Any, end: Any, *options: Any) -> Any:
    """Bounds on the device would make a result on the host one that raises when it is used."""
    device = options[-2]
    if not (is_on_xla(start) or is_on_xla(end)) or (device is not None and device.type == "xla"):
        return stock(start, end, *options)
    bounds = [bound.cpu() if is_on_xla(bound) else bound for bound in (start, end)]
    return passing_on(positional(op))(*bounds, *options)


kaiser_window = Fix(
    "kaiser_window",
    "fails",
    dtypes=FLOATS,
    example=lambda x: torch.kaiser_window(7, dtype=x.dtype, device=x.device),
)


@kaiser_window.wrap(
    aten.kaiser_window.default, aten.kaiser_window.periodic, aten.kaiser_window.beta
)
def _from_the_host(op: OpOverload, *values: Any) -> torch.Tensor:
    *options, device, pin_memory = values
    return positional(op)(*options, "cpu", pin_memory).to(device)


triangle_indices = host_op(
    "triangle_indices",
    dtypes=(torch.int32, torch.int64),
    example=lambda x: [
        indices(4, 6, 1, dtype=x.dtype, device=x.device)
        for indices in (torch.tril_indices, torch.triu_indices)
    ],
)


@triangle_indices.wrap(aten.tril_indices.default, aten.triu_indices.default)
def _triangle_indices(
    op: OpOverload, stock: Kernel, row: int, col: int, offset: int, *options: Any
) -> torch.Tensor:
    dtype, layout, device, pin_memory = options
    dtype = dtype if isinstance(dtype, torch.dtype) else torch.int64  # the default is a number
    is_plain = dtype in (torch.int32, torch.int64) and layout in (None, torch.strided)
    if pin_memory or not is_plain or min(row, col) < 0 or row * col >= triangles.MOST_ELEMENTS:
        return stock(row, col, offset, dtype, layout, device, pin_memory)
    upper = op is aten.triu_indices.default
    offset = min(max(col - row - offset if upper else offset, -row), col)
    if not (count := triangles.count_of(row, col, offset)):
        return torch.empty(2, 0, dtype=dtype, device=device)
    return _triangle_of(torch.empty((), dtype=dtype, device=device), row, col, offset, count, upper)
