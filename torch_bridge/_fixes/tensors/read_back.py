"""Reading tensors back to the host.

torch_xla finds a compiled program by a hash of the graph's ops and shapes, so `cat([p, q, p])` and
`cat([p, q, q])` would share one. We compute each graph together with a marker, a node that is named
after the graph's text and so enters the hash.
"""

import gc
from collections.abc import Sequence
from typing import Any

import torch

from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._graph.markers import compute_as_wired, wiring_markers
from torch_bridge._graph.scalars import Number, as_tensor
from torch_bridge._graph.splice import is_beyond_device, is_on_xla
from torch_bridge._runtime import xla
from torch_bridge._runtime.dispatcher import tree_leaves

aten = torch.ops.aten


def _example(x: torch.Tensor) -> list[torch.Tensor]:
    p, q = (-row.cpu().to(x.device) for row in x[2:])
    return [torch.cat([p, q, last]).cpu() for last in (p, q)]


read_back = Fix(
    "read_back",
    "gives the result of an earlier graph with the same ops, wired differently; drops the "
    "imaginary part of complex128",
    guard=True,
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
        return stock(self, dtype, layout, device, pin_memory, non_blocking, memory_format)
    if _loses_imaginary_part(self):
        return xla.to_host([self])[0].to(device, dtype)
    compute_as_wired([self])
    result = torch.empty(0, dtype=dtype or self.dtype, layout=layout, device=device)
    return aten._copy_from(self, result).to(memory_format=memory_format or torch.preserve_format)


@read_back.wrap(aten.copy_.default)
def _copy_(
    stock: Kernel, self: torch.Tensor, src: torch.Tensor, non_blocking: bool
) -> torch.Tensor:
    if not is_on_xla(self):
        return self.copy_(src.cpu())
    return stock(self, src, non_blocking)


@read_back.wrap(aten._to_cpu.default)
def _to_cpu(tensors: Sequence[Any]) -> list[torch.Tensor]:
    """`item()` and every op that runs on the host read their operands here."""
    # A number that stands for a tensor reaches us as a number, but must go back as a tensor.
    beside = next(filter(is_on_xla, tensors))
    return xla.to_host([as_tensor(x, beside) if isinstance(x, Number) else x for x in tensors])


@read_back.wrap("torch_xla._XLAC._xla_get_cpu_tensors")
def _to_host(stock: Kernel, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    sent = [torch.view_as_real_copy(x) if _loses_imaginary_part(x) else x for x in tensors]
    received = stock([*sent, *wiring_markers(sent)])
    return [
        on_host if as_sent is x else torch.view_as_complex(on_host)
        for x, as_sent, on_host in zip(tensors, sent, received, strict=False)
    ]


@read_back.wrap("torch_xla.core.xla_model._maybe_convert_to_cpu")
def _before_saving(stock: Kernel, data: Any, convert: bool = True) -> Any:
    compute_as_wired([leaf for leaf in tree_leaves(data) if isinstance(leaf, torch.Tensor)])
    return stock(data, convert)


@read_back.wrap("torch_xla._XLAC._xla_step_marker", strict_only=True)
def _sync(stock: Kernel, *args: Any, **kwargs: Any) -> None:
    """torch_xla has no list of the tensors that it will compute, so we search Python's heap."""
    alive = [x for x in gc.get_objects() if issubclass(type(x), torch.Tensor) and _is_plain_xla(x)]
    alive += [x.grad for x in alive if x.is_leaf and x.grad is not None]
    markers = wiring_markers(sorted({id(x): x for x in alive}.values(), key=xla.creation_order))
    stock(*args, **kwargs)
    del markers  # they had to be alive to be computed


def _loses_imaginary_part(x: torch.Tensor) -> bool:
    return is_on_xla(x) and x.dtype == torch.complex128 and not is_beyond_device(x.dtype)


def _is_plain_xla(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and is_on_xla(tensor)
