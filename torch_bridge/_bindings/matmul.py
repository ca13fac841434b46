"""Matrix products: `alpha` and `beta`, and the CPU plugin's float16 sums.

The product itself stays torch_xla's, so that its precision setting holds.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from torch_bridge import _runtime
from torch_bridge._bindings.arguments import is_float16
from torch_bridge._bindings.promotion import widened
from torch_bridge._kernel import Kernel, spliced
from torch_bridge._registry import FLOATS, Fix

_scale = spliced(widened(lambda product, alpha: alpha * product))
_scale_and_add = spliced(widened(lambda product, alpha, x, beta: alpha * product + beta * x))


def sums_in_float16(x: torch.Tensor, *others: Any) -> bool:
    """The CPU plugin does. The CPU sums in float32, as a TPU's matrix unit does."""
    return is_float16(x) and _runtime.platform() == "cpu"


def in_float32(stock: Kernel, *arguments: Any) -> Any:
    results = stock(*tree_map_only(torch.Tensor, torch.Tensor.float, arguments))
    return tree_map_only(torch.Tensor, torch.Tensor.half, results)


def _is_scaled_or_narrow(
    x: torch.Tensor, a: torch.Tensor, b: torch.Tensor, beta: Any, alpha: Any
) -> bool:
    return beta != 1 or alpha != 1 or sums_in_float16(a)


def long_rows(x: torch.Tensor) -> torch.Tensor:
    """Each row starts with 2048, to which float16 cannot add the ones that follow."""
    return x.new_ones(256, 256).masked_fill(torch.arange(256, device=x.device) == 0, 2048)


def _scaled(multiply: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def binding(
        stock: Kernel, x: torch.Tensor, a: torch.Tensor, b: torch.Tensor, beta: Any, alpha: Any
    ) -> torch.Tensor:
        # `alpha` is often there to bring a product back into float16's range.
        product = multiply(a.float(), b.float()) if is_float16(a) else multiply(a, b)
        result = _scale(product, alpha) if beta == 0 else _scale_and_add(product, alpha, x, beta)
        return result.to(a.dtype)

    return binding


NARROW_SUM = "sums float16 in float16 on the CPU plugin"

Fix(
    "matmul", NARROW_SUM, (torch.float16,), lambda x: long_rows(x) @ x.new_ones(256, 256).tril()
).compose("mm", "bmm", when=sums_in_float16)(in_float32)

Fix(
    "addmm",
    f"runs on the host with `alpha` or `beta`; {NARROW_SUM}",
    FLOATS,
    lambda x: torch.addmm(x[0, :2], x[2:], x[2:].T, beta=0, alpha=1 / 64),
).compose(when=_is_scaled_or_narrow)(_scaled(torch.mm))

Fix(
    "baddbmm",
    "`beta=0` keeps NaN; overflows float16 before `alpha` applies",
    FLOATS,
    lambda x: torch.baddbmm(x[0, :2], x[None, 2:], x[2:].T[None], beta=0, alpha=1 / 64),
).compose(when=_is_scaled_or_narrow)(_scaled(torch.bmm))
