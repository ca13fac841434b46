"""Matrix products with `alpha` and `beta`.

The product itself stays torch_xla's, so that its precision setting holds.
"""

from collections.abc import Callable
from typing import Any

import torch

from torch_bridge._bindings.promotion import widened
from torch_bridge._kernel import Kernel, spliced
from torch_bridge._registry import FLOATS, Fix

_scale = spliced(widened(lambda product, alpha: alpha * product))
_scale_and_add = spliced(widened(lambda product, alpha, x, beta: alpha * product + beta * x))


def _is_scaled(x: torch.Tensor, a: torch.Tensor, b: torch.Tensor, beta: Any, alpha: Any) -> bool:
    return beta != 1 or alpha != 1


def _scaled(multiply: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def binding(
        stock: Kernel, x: torch.Tensor, a: torch.Tensor, b: torch.Tensor, beta: Any, alpha: Any
    ) -> torch.Tensor:
        # `alpha` is often there to bring a product back into float16's range.
        product = multiply(a.float(), b.float()) if a.dtype == torch.float16 else multiply(a, b)
        result = _scale(product, alpha) if beta == 0 else _scale_and_add(product, alpha, x, beta)
        return result.to(a.dtype)

    return binding


Fix(
    "addmm",
    "runs on the host with `alpha` or `beta`",
    FLOATS,
    lambda x: torch.addmm(x[0, :2], x[2:], x[2:].T, beta=0, alpha=1 / 64),
).compose(when=_is_scaled)(_scaled(torch.mm))

Fix(
    "baddbmm",
    "`beta=0` keeps NaN; overflows float16 before `alpha` applies",
    FLOATS,
    lambda x: torch.baddbmm(x[0, :2], x[None, 2:], x[2:].T[None], beta=0, alpha=1 / 64),
).compose(when=_is_scaled)(_scaled(torch.bmm))
