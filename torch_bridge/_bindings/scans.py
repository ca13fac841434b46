"""Running totals and extremes."""

import torch

import xla_ops
from torch_bridge._bindings.arguments import is_real
from torch_bridge._edges import with_gradient
from torch_bridge._jax_op import jax_op
from torch_bridge._kernel import Kernel
from torch_bridge._registry import FLOATS, REALS, Fix
from xla_ops._scans import cumprod_backward

Fix(
    "cumsum",
    "does not widen integers; adds 16-bit floats in 16 bits",
    REALS,
    lambda x: x.cumsum(1),
).lower()(lambda x, dim, dtype: xla_ops.cumsum(x, dim, dtype=dtype))

cumprod = Fix(
    "cumprod",
    "runs on the host for integers; its gradient is quadratic and loses NaN",
    REALS,
    with_gradient(lambda x: x[::3].cumprod(1)),
)
cumprod.lower()(lambda x, dim, dtype: xla_ops.cumprod(x, dim, dtype=dtype))
_cumprod_backward = jax_op(cumprod_backward)


@cumprod.around_autograd("cumprod_backward")
def _first_derivative(
    general: Kernel, grad: torch.Tensor, x: torch.Tensor, dim: int, output: torch.Tensor
) -> torch.Tensor:
    # As on the CPU, only the slow formula can be differentiated again.
    return (general if torch.is_grad_enabled() else _cumprod_backward)(grad, x, dim, output)


Fix("logcumsumexp", "runs on the host", FLOATS, lambda x: x.logcumsumexp(1)).lower(
    "_logcumsumexp", when=is_real
)(xla_ops.logcumsumexp)

Fix("cummax", "drops NaN; a tie keeps the earlier index", REALS, lambda x: x.cummax(1)).lower()(
    xla_ops.cummax
)
Fix("cummin", "runs on the host", REALS, lambda x: x.cummin(1)).lower()(xla_ops.cummin)
