"""How far two right results of one op can be apart.

Where terms cancel, the error can be much more than `rtol` of the result. To find how much more, we
change the inputs by `rtol` and see how far the CPU's own result moves.
"""

from collections.abc import Iterator
from typing import Any

import torch

from torch_bridge._diagnostics.call import Call
from torch_bridge._diagnostics.compare.accuracy import product_error
from torch_bridge._diagnostics.compare.agreement import (
    Tolerances,
    in_wider_dtype,
    is_inexact,
    tolerance_of,
)
from torch_bridge._runtime.dispatcher import (
    name_of,
)

_SUMS_OF_PRODUCTS = frozenset(
    [
        "_grouped_mm",
        "addbmm",
        "addmm",
        "addmv",
        "baddbmm",
        "bmm",
        "convolution",
        "convolution_backward",
        "dot",
        "einsum",
        "mm",
        "mv",
    ]
)
# The pointwise ops that round more than once.
_FUSED = frozenset({"add", "addcdiv", "addcmul", "lerp", "rsub", "sub"})
# The relative error of the ops that the CPU itself only approximates.
_APPROXIMATED = {"_dirichlet_grad": 1e-2, "_standard_gamma_grad": 1e-3}
_TRIALS = 12


def allowances(
    call: Call, index: int, expected: torch.Tensor, tolerances: Tolerances
) -> Iterator[torch.Tensor]:
    """Errors that rounding can explain in result `index` of the CPU call `call`, by element."""
    name = name_of(call.op).removeprefix("_foreach_").rstrip("_")
    is_pointwise = torch.Tag.pointwise in call.op.tags or name == "floor_divide"
    if not is_inexact(expected):
        return
    rtol = tolerance_of(expected.dtype, tolerances)[0]
    if expected.is_complex():  # either part is rounded on the scale of the whole number
        yield rtol * in_wider_dtype(expected).abs().nan_to_num(0.0, 0.0)
    if name in _APPROXIMATED:
        yield _APPROXIMATED[name] * in_wider_dtype(expected).abs().nan_to_num(0.0, 0.0)
    if name in _SUMS_OF_PRODUCTS:
        # 16-bit products are summed in float32, which adds next to nothing to their own error.
        yield max(rtol, product_error()) * _norm_of_terms(
            call, index, 2 if expected.itemsize <= 2 else 1
        )
    elif not is_pointwise or name in _FUSED or "backward" in name:
        for seed in range(_TRIALS):
            try:
                up, down = (_nudged(call, tolerances, seed, sign)[index] for sign in (1, -1))
            except (RuntimeError, ValueError):  # nudged out of the op's domain
                continue
            # At a jump only one direction moves the result, and a jump excuses nothing.
            if up.shape == down.shape == expected.shape:
                yield torch.minimum(_distance(up, expected), _distance(down, expected))


def narrow_sum_allowances(
    call: Call, index: int, expected: torch.Tensor, tolerances: Tolerances
) -> Iterator[torch.Tensor]:
    """The error of a product that is summed in float16, as the CPU plugin sums large ones.

    Each of n additions rounds a partial sum, and those errors add up like a random walk.
    """
    if expected.dtype == torch.float16 and name_of(call.op).rstrip("_") in _SUMS_OF_PRODUCTS:
        ones = call.map_tensors(lambda x: torch.ones_like(x) if is_inexact(x) else x)
        additions = _norm_of_terms(ones, index, 1)
        partial_sum = _norm_of_terms(call, index, 2).maximum(in_wider_dtype(expected).abs())
        yield tolerance_of(expected.dtype, tolerances)[0] * additions.sqrt() * partial_sum


def _norm_of_terms(call: Call, index: int, power: int) -> torch.Tensor:
    """The `power`-norm of the products that are summed into each element."""
    sizes = call.map_tensors(lambda x: in_wider_dtype(x).abs() ** power if is_inexact(x) else x)
    scales = {key: abs(v) ** power for key, v in call.kwargs.items() if key in ("alpha", "beta")}
    total = sizes._replace(kwargs=sizes.kwargs | scales).run()[index]
    return total.nan_to_num(0.0) ** (1 / power)


def _nudged(call: Call, tolerances: Tolerances, seed: int, sign: int) -> list[Any]:
    generator = torch.Generator().manual_seed(seed)

    def nudge(x: torch.Tensor) -> torch.Tensor:
        if not is_inexact(x):
            return x
        direction = torch.randint(2, x.shape, generator=generator, dtype=torch.int8) * 2 - 1
        step = sign * tolerance_of(x.dtype, tolerances)[0]
        return (in_wider_dtype(x) * (1 + step * direction.double())).to(x.dtype)

    return call.map_tensors(nudge).run()


def _distance(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (in_wider_dtype(a) - in_wider_dtype(b)).abs().nan_to_num(0.0, 0.0)
