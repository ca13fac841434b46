"""Our answers where the CPU has no single one, as docs/known-differences.md lists them.

They are computed on the CPU, so such an op is still checked, and a real fault in it is found.
"""

import itertools
from collections.abc import Callable, Collection
from typing import Any

import torch

from torch_bridge._diagnostics.call import Call, spread
from torch_bridge._runtime.dispatcher import OpOverload, TorchDispatchMode, name_of, tree_map_only

_HALVES = (torch.float16, torch.bfloat16)
_ROUNDED_ONCE = frozenset(
    f"{name}{suffix}"
    for name in (
        "_adaptive_avg_pool3d",
        "_dirichlet_grad",
        "_standard_gamma_grad",
        "addbmm",
        "grid_sampler_2d",
        "grid_sampler_3d",
        "logit",
        "upsample_bilinear2d",
        "upsample_linear1d",
        "upsample_trilinear3d",
    )
    for suffix in ("", "_backward")
)
_AS_IN_SCALAR_LOOP = frozenset(
    f"{name}_backward" for name in ("hardswish", "hardtanh", "logit", "softshrink")
)
_DETECTION = frozenset(
    name
    for op in ("deform_conv2d", "nms", "roi_align", "roi_pool")
    for name in (f"torchvision::{op}", f"torchvision::_{op}_backward")
)
_JAGGED_EXACT = frozenset(["amax", "amin", "argmax", "argmin", "max", "min", "to_padded_tensor"])


class Intended(Call):
    """A CPU call that gives our answer."""

    def run(self) -> list[Any]:
        return spread([_answer(self)])


class Intending(TorchDispatchMode):
    """Makes a program on the CPU take our answers for `ops`."""

    def __init__(self, ops: Collection[OpOverload]) -> None:
        super().__init__()
        self._ops = ops

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        call = Call(op, args, kwargs or {})
        return _answer(call) if op in self._ops and has_answer(call) else op(*args, **call.kwargs)


def has_answer(call: Call) -> bool:
    return _function_for(call) is not None


def is_partly_unset(call: Call) -> bool:
    """Whether the CPU's result can hold whatever was in its memory."""
    return _function_for(call) is _grouped_mm


def is_exact_only_with_us(call: Call) -> bool:
    """Whether the CPU refuses the call or rounds it through a double."""
    first = call.args[0] if name_of(call.op) in _JAGGED_EXACT else None
    return isinstance(first, torch.Tensor) and first.is_nested and first.dtype == torch.int64


def may_crash_cpu(call: Call) -> bool:
    """torchvision reads out of bounds for a box or an offset that lies nowhere."""
    if call.op.name() not in _DETECTION:
        return False
    given = call.arguments()
    if "rois" not in given:
        return "offset" in given and bool(given["offset"].isnan().any())
    boxes, count = given["rois"], given.get("batch_size", len(call.args[0]))
    images = boxes.flatten()[::5]
    return not (boxes.isfinite().all() and ((images >= 0) & (images < count)).all())


def undefined_elements(call: Call, result: torch.Tensor) -> torch.Tensor | None:
    """Where a cast to an integer met NaN, or a float out of range."""
    position = {"_to_copy": 0, "copy": 1, "copy_": 1}.get(name_of(call.op))
    source = None if position is None else call.args[position]
    if not isinstance(source, torch.Tensor) or not source.is_floating_point() or source.is_nested:
        return None
    if result.is_floating_point() or result.is_complex() or result.dtype == torch.bool:
        return None
    whole, limits = source.double().trunc(), torch.iinfo(result.dtype)
    return ~((whole >= limits.min) & (whole < float(limits.max + 1))).expand(result.shape)


def _answer(call: Call) -> Any:
    # To find how far rounding reaches, the call is repeated in wider dtypes.
    return (_function_for(call) or _as_it_is)(call)


def _function_for(call: Call) -> Callable[[Call], Any] | None:
    name = name_of(call.op)
    if call.op.name() in _DETECTION:
        return _rounded_once if _is_narrow_or_mixed(call) else None
    if call.op.namespace != "aten" or call.cotangent is not None or call.written():
        return None
    if name == "_grouped_mm":
        return _grouped_mm
    if name == "histc" and not call.args[0].is_floating_point():
        return _histc
    if name in _ROUNDED_ONCE and call.args[0].dtype in _HALVES:
        return _rounded_once
    return _in_scalar_loop if name in _AS_IN_SCALAR_LOOP else None


def _as_it_is(call: Call) -> Any:
    return call.op(*call.args, **call.kwargs)


def _histc(call: Call) -> torch.Tensor:
    options = {name: int(value) for name, value in call.arguments().items() if name != "self"}
    return call.op(call.args[0].double(), **options).to(call.args[0].dtype)


def _rounded_once(call: Call) -> Any:
    def cast(dtype: torch.dtype) -> Callable[[torch.Tensor], torch.Tensor]:
        return lambda x: x.to(dtype) if x.is_floating_point() else x

    wide = call.map_tensors(cast(torch.float32))
    if "roi_align" in call.op.name() and call.args[0].dtype == torch.float16:
        wide = _with_float16_boxes(wide)
    return tree_map_only(torch.Tensor, cast(call.args[0].dtype), _answer(wide))


def _with_float16_boxes(call: Call) -> Call:
    """A box's corners and size are rounded as on the CPU."""
    given = call.arguments()
    boxes, shift = given["rois"], 0.5 * given["aligned"]
    scale = torch.tensor(given["spatial_scale"], dtype=torch.float16)
    start, end = ((boxes[:, 1:] * scale.item()).half() - shift).chunk(2, 1)
    corner = start.float() + shift
    boxes = torch.cat([boxes[:, :1], corner, corner + (end - start)], 1)
    return Call(call.op, (call.args[0], boxes, 1.0, *call.args[3:]), call.kwargs)


def _is_narrow_or_mixed(call: Call) -> bool:
    tensors = (x for x in call.operands() if isinstance(x, torch.Tensor))
    dtypes = {x.dtype for x in tensors if x.is_floating_point()}
    return len(dtypes) > 1 or not dtypes.isdisjoint(_HALVES)


def _in_scalar_loop(call: Call) -> Any:
    """The CPU takes that loop for elements with gaps between them."""
    return _as_it_is(call.map_tensors(lambda x: torch.stack([x, x], -1)[..., 0]))


def _grouped_mm(call: Call) -> torch.Tensor:
    """The CPU's own also refuses rows whose length in bytes is no multiple of 16."""
    left, right, ends = *call.args[:2], call.arguments().get("offs")
    if ends is None:
        return left @ right
    groups = list(itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()])))
    if left.ndim == right.ndim:
        return torch.stack([left[:, group] @ right[group] for group in groups])
    result = left.new_zeros(left.shape[-2], right.shape[-1])
    for index, group in enumerate(groups):
        if left.ndim == 2:
            result[group] = left[group] @ right[index]
        else:
            result[:, group] = left[index] @ right[:, group]
    return result
