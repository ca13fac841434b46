"""Reading tensors back to the host, by calls that `graph_identity` can mark."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_bridge._dispatch.blame import passing_on
from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._graph.scalars import Number, as_tensor
from torch_bridge._graph.splice import is_beyond_device, is_on_xla
from torch_bridge._runtime import targets, xla

aten = torch.ops.aten


def _example(x: torch.Tensor) -> list[torch.Tensor]:
    p, q = (-row.cpu().to(x.device) for row in x[2:])
    return [torch.cat([p, q, last]).cpu() for last in (p, q)]


read_back = Fix(
    "read_back",
    "gives the result of an earlier graph with the same ops, wired differently; drops the "
    "imaginary part of complex128",
    guard=True,
    needs=("graph_identity",),
    dtypes=(torch.float32, torch.complex128),
    example=_example,
)


# No read here goes through `stock`, which holds the GIL. If the device reports an error then, such
# as running out of memory, torch_xla ends the process.
@read_back.wrap(aten._to_copy.default)
def _to_copy(
    stock: Kernel,
    self: torch.Tensor,
    dtype: torch.dtype | None,
    layout: torch.layout | None,
    device: torch.device | None,
    pin_memory: bool | None,
    non_blocking: bool,
    memory_format: torch.memory_format | None,
) -> torch.Tensor:
    if device is None or device.type != "cpu":
        _compute_before_leaving(self, device)
        return stock(self, dtype, layout, device, pin_memory, non_blocking, memory_format)
    if _loses_imaginary_part(self):
        return xla.to_host([self])[0].to(device, dtype)
    _compute_before_leaving(self, device)
    result = torch.empty(0, dtype=dtype or self.dtype, layout=layout, device=device)
    result = passing_on(aten._copy_from)(self, result)  # the device reports its errors here
    return result.to(memory_format=memory_format or torch.preserve_format)


@read_back.wrap(aten.copy.default)
def _copy(stock: Kernel, self: torch.Tensor, src: torch.Tensor, non_blocking: bool) -> torch.Tensor:
    _compute_before_leaving(src, self.device)
    return stock(self, src, non_blocking)


@read_back.wrap(aten.copy_.default)
def _copy_(
    stock: Kernel, self: torch.Tensor, src: torch.Tensor, non_blocking: bool
) -> torch.Tensor:
    if not is_on_xla(self):
        return self.copy_(src.cpu())
    _compute_before_leaving(src, self.device)
    return stock(self, src, non_blocking)


@read_back.wrap(aten._to_cpu.default)
def _to_cpu(tensors: Sequence[Any]) -> list[torch.Tensor]:
    """`item()` and every op that runs on the host read their operands here."""
    # A number that stands for a tensor reaches us as a number, but must go back as a tensor.
    beside = next(filter(is_on_xla, tensors))
    return xla.to_host([as_tensor(x, beside) if isinstance(x, Number) else x for x in tensors])


@read_back.wrap(targets.TO_HOST)
def _to_host(stock: Kernel, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    sent = [torch.view_as_real_copy(x) if _loses_imaginary_part(x) else x for x in tensors]
    received = stock(sent)
    return [
        on_host if as_sent is x else torch.view_as_complex(on_host)
        for x, as_sent, on_host in zip(tensors, sent, received, strict=True)
    ]


def _compute_before_leaving(x: Any, device: torch.device | None) -> None:
    """Or torch_xla would compute it from C++, on the way to the host or to another chip."""
    if device is None or not is_on_xla(x):  # `copy_` also takes a number
        return
    if (device.type != "xla" or device.index not in (None, x.device.index)) and xla.pending([x]):
        xla.compute([x], wait=True)


def _loses_imaginary_part(x: torch.Tensor) -> bool:
    return is_on_xla(x) and x.dtype == torch.complex128 and not is_beyond_device(x.dtype)
