"""Every fix's example where float32 gives way to bfloat16: no further from the CPU than stock."""

import contextlib
import warnings

import torch
import torch_xla
from torch.utils._pytree import tree_leaves

import torch_bridge
from torch_bridge._dispatch.examples import edge_values

# A few roundings to bfloat16.
TOLERANCE = 2**-6
# Stock ends the process on these, so they must simply be right.
CRASHING = ["grouped_mm"]


def in_autocast(device):
    return torch.autocast(device.type, torch.bfloat16)


def harm_by(fix, mode=contextlib.nullcontext, floats=torch.float32):
    """How the example is worse with the fixes than without, or None. `mode` takes the device."""
    has_floats = any(dtype.is_floating_point for dtype in fix.dtypes)
    dtype = floats if has_floats else fix.dtypes[0]

    def run(device):
        try:
            with mode(device), warnings.catch_warnings(action="ignore"):
                results = tree_leaves(fix.example(edge_values(dtype).to(device)))
            return [torch.as_tensor(result).detach().cpu() for result in results]
        except Exception as error:
            return error

    device = torch_xla.device()
    with torch_bridge.enabled():
        want, ours = run(torch.device("cpu")), run(device)
    if isinstance(want, Exception):
        return f"the CPU raises {want!r}"
    if isinstance(ours, list) and not any(map(_harm, want, ours, [None] * len(want))):
        return None
    with torch_bridge.enabled([]):
        stock = RuntimeError() if fix.name in CRASHING else run(device)
    if isinstance(ours, Exception):
        return f"raises {ours!r}"
    if isinstance(stock, Exception):  # torch_xla's own casts, as for `max_pool2d`, still hold
        ours, stock = (
            [x.float() if x.dtype == torch.bfloat16 else x for x in ours],
            [None] * len(want),
        )
        want = [x.float() if x.dtype == torch.bfloat16 else x for x in want]
    return next(filter(None, map(_harm, want, ours, stock)), None)


def _harm(want, ours, stock):
    """Where `stock` is None, `ours` must be right."""
    if stock is not None and stock.shape != want.shape:
        stock = None
    if ours.shape != want.shape or ours.dtype not in (want.dtype, getattr(stock, "dtype", None)):
        return f"gives {ours.dtype}{list(ours.shape)}, the CPU {want.dtype}{list(want.shape)}"
    allowed = TOLERANCE if want.is_floating_point() or want.is_complex() else 0
    if stock is not None:
        allowed = _distance(stock, want) + allowed
    worse = _distance(ours, want) > allowed
    return f"gives {ours[worse]}, the CPU {want[worse]}" if worse.any() else None


def _distance(got, want):
    same = (got == want) | (got.isnan() & want.isnan())
    got, want = got.to(torch.complex128), want.to(torch.complex128)
    relative = (got - want).abs() / want.abs().clamp(min=1)
    return relative.nan_to_num(torch.inf, torch.inf).clamp(min=1e-300).masked_fill(same, 0)
