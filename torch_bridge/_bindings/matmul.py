"""Matrix products and convolutions: `alpha` and `beta`, and faults of the CPU plugin.

The product itself stays torch_xla's, so that its precision setting holds.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

from torch_bridge import _runtime
from torch_bridge._bindings.promotion import widened
from torch_bridge._kernel import Kernel, spliced
from torch_bridge._registry import FLOATS, Fix

_scale = spliced(widened(lambda product, alpha: alpha * product))
_scale_and_add = spliced(widened(lambda product, alpha, x, beta: alpha * product + beta * x))


def _sums_in_float16(x: torch.Tensor, *others: Any) -> bool:
    """The CPU plugin does. The CPU sums in float32, as a TPU's matrix unit does."""
    return x.dtype == torch.float16 and _runtime.platform() == "cpu"


def _in_float32(stock: Kernel, *arguments: Any) -> Any:
    results = stock(*tree_map_only(torch.Tensor, torch.Tensor.float, arguments))
    return tree_map_only(torch.Tensor, torch.Tensor.half, results)


def _needs_fix(x: torch.Tensor, a: torch.Tensor, b: torch.Tensor, beta: Any, alpha: Any) -> bool:
    return beta != 1 or alpha != 1 or _sums_in_float16(a)


def _long_rows(x: torch.Tensor) -> torch.Tensor:
    """Each row starts with 2048, to which float16 cannot add the ones that follow."""
    return x.new_ones(256, 256).masked_fill(torch.arange(256, device=x.device) == 0, 2048)


def _scaled(multiply: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def binding(
        stock: Kernel, x: torch.Tensor, a: torch.Tensor, b: torch.Tensor, beta: Any, alpha: Any
    ) -> torch.Tensor:
        # `alpha` is often there to bring a product back into float16's range.
        product = multiply(a.float(), b.float()) if a.dtype == torch.float16 else multiply(a, b)
        result = _scale(product, alpha) if beta == 0 else _scale_and_add(product, alpha, x, beta)
        return result.to(a.dtype)

    return binding


_NARROW_SUM = "sums float16 in float16 on the CPU plugin"

Fix(
    "matmul", _NARROW_SUM, (torch.float16,), lambda x: _long_rows(x) @ x.new_ones(256, 256).tril()
).compose("mm", "bmm", when=_sums_in_float16)(_in_float32)

Fix(
    "addmm",
    f"runs on the host with `alpha` or `beta`; {_NARROW_SUM}",
    FLOATS,
    lambda x: torch.addmm(x[0, :2], x[2:], x[2:].T, beta=0, alpha=1 / 64),
).compose(when=_needs_fix)(_scaled(torch.mm))

Fix(
    "baddbmm",
    "`beta=0` keeps NaN; overflows float16 before `alpha` applies",
    FLOATS,
    lambda x: torch.baddbmm(x[0, :2], x[None, 2:], x[2:].T[None], beta=0, alpha=1 / 64),
).compose(when=_needs_fix)(_scaled(torch.bmm))


def _convolutions(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    long_sums = F.conv1d(_long_rows(x)[..., None], x.new_ones(256, 256, 1))
    return long_sums, F.conv1d(x[None], x[3, :4, None, None].expand(4, 1, 2), groups=4)


convolution = Fix(
    "convolution",
    f"{_NARROW_SUM}, where a depthwise float64 one also spreads NaN to every channel",
    (torch.float16, torch.float64),
    _convolutions,
)
convolution.compose("convolution_backward", when=_sums_in_float16)(_in_float32)


def _mixes_channels(x: torch.Tensor, *arguments: Any) -> bool:
    """The CPU plugin makes a depthwise float64 filter dense with zeros, and 0 * NaN is NaN."""
    groups = arguments[-1]
    return x.dtype == torch.float64 and 1 < groups == x.shape[1] and _runtime.platform() == "cpu"


def _with_zero_channels(x: torch.Tensor, dim: int) -> torch.Tensor:
    return torch.stack([x, torch.zeros_like(x)], dim + 1).flatten(dim, dim + 1)


@convolution.compose(when=lambda *values: _sums_in_float16(*values) or _mixes_channels(*values))
def _convolution(stock: Kernel, x: torch.Tensor, weight: torch.Tensor, *options: Any) -> Any:
    if x.dtype == torch.float16:
        return _in_float32(stock, x, weight, *options)
    # Groups of two channels stay apart.
    *_, transposed, _output_padding, _groups = options
    weight = _with_zero_channels(weight, 0 if transposed else 1)
    return stock(_with_zero_channels(x, 1), weight, *options)
