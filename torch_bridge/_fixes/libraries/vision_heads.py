"""The steps of torchvision's R-CNN heads that take a shape from the values of boxes.

Each such shape cuts the graph, and each new one compiles another. These mask instead.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from torch_bridge._dispatch.examples import longs, with_gradient
from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._fixes.libraries.vision_ops import TORCHVISION, vision_fix
from torch_bridge._graph.jax_op import jax_op
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import targets, xla
from xla_ops.internal import detection

# In pixels of a level. A box here is sound on any device, and `roi_align` does no work for it.
_OUTSIDE = -4
# As in torchvision's loss.
_SMOOTH_BELOW = 1 / 9


def _pooling_levels(x: torch.Tensor) -> object:
    from torchvision.ops import MultiScaleRoIAlign

    pool = MultiScaleRoIAlign(["fine", "coarse"], 2, 2, canonical_scale=3, canonical_level=1)
    boxes = x.new_tensor([[1, 0, 3, 1], [0, 0, 6, 2]])
    return with_gradient(
        lambda x: pool({"fine": x[None, None], "coarse": x[None, None, 1:, 3:]}, [boxes], [(2, 6)])
    )(x[2:] / 64)


multiscale_roi_align = vision_fix(
    "multiscale_roi_align", needs=("roi_align",), example=_pooling_levels
)


@multiscale_roi_align.wrap(targets.POOL_LEVELS)
def _pool_levels(
    stock: Kernel,
    x_filtered: list[torch.Tensor],
    boxes: list[torch.Tensor],
    output_size: list[int],
    sampling_ratio: int,
    scales: list[float] | None,
    mapper: Any,
) -> torch.Tensor:
    if len(x_filtered) < 2 or not scales or mapper is None or not _is_ours(*x_filtered, *boxes):
        return stock(x_filtered, boxes, output_size, sampling_ratio, scales, mapper)
    levels, first = mapper(boxes), x_filtered[0]
    by_image = levels[:, None].split([len(some) for some in boxes])
    result = first.new_zeros(len(levels), first.shape[1], *output_size)
    for level, (features, scale) in enumerate(zip(x_filtered, scales, strict=False)):
        own = [
            some.masked_fill(wanted != level, _OUTSIDE / scale)
            for some, wanted in zip(boxes, by_image, strict=True)
        ]
        pooled = stock([features], own, output_size, sampling_ratio, [scale], mapper)
        result = pooled.to(result.dtype).where(levels.view(-1, 1, 1, 1) == level, result)
    return result


def _is_ours(*tensors: torch.Tensor) -> bool:
    """A trace must serve any number of boxes."""
    return all(map(is_on_xla, tensors)) and not torch.jit.is_tracing()


def _box_losses(x: torch.Tensor) -> object:
    from torchvision.models.detection import roi_heads

    def losses(x: torch.Tensor) -> torch.Tensor:
        labels, wanted = longs(x, 0, 1), x.detach()[:, 2:]
        return torch.stack(
            roi_heads.fastrcnn_loss(x[:, :2], x[:, :4].repeat(1, 2), [labels], [wanted])
        )

    return with_gradient(losses)(x[2:] / 64)


fastrcnn_loss = vision_fix("fastrcnn_loss", example=_box_losses)


@fastrcnn_loss.wrap("torchvision.models.detection.roi_heads.fastrcnn_loss")
def _fastrcnn_loss(
    stock: Kernel,
    class_logits: torch.Tensor,
    box_regression: torch.Tensor,
    labels: list[torch.Tensor],
    regression_targets: list[torch.Tensor],
) -> tuple[torch.Tensor, torch.Tensor]:
    if not (_is_ours(class_logits, box_regression, *labels) and box_regression.numel()):
        return stock(class_logits, box_regression, labels, regression_targets)
    classes, count = torch.cat(labels), len(class_logits)
    classification = F.cross_entropy(class_logits, classes)
    is_background = classes[:, None] <= 0
    rows = torch.arange(count, device=classes.device)
    predicted = box_regression.reshape(count, -1, 4)[rows, classes.clamp(min=0)]
    predicted = predicted.masked_fill(is_background, 0)
    wanted = torch.cat(regression_targets).masked_fill(is_background, 0)
    total = F.smooth_l1_loss(predicted, wanted, beta=_SMOOTH_BELOW, reduction="sum")
    return classification, total / count


def _pasting(x: torch.Tensor) -> object:
    """Also whether anything was read back, which is no fault on the CPU."""
    from torchvision.models.detection import roi_heads

    masks, boxes = x[2:, :4].repeat(2, 1)[None, None] / 64, x.new_tensor([[1, 0.5, 4, 6]])
    reads = xla.fallback_counts().get(xla.ITEM)
    pasted = roi_heads.paste_masks_in_image(masks, boxes, (6, 7))
    return pasted, xla.fallback_counts().get(xla.ITEM) == reads


paste_masks = Fix(
    "paste_masks",
    "Mask R-CNN reads each box back to paste its mask, and compiles for each size",
    dtypes=(torch.float32,),
    example=_pasting,
    library=TORCHVISION,
)
_paste = jax_op(detection.paste)


@paste_masks.wrap(
    "torchvision.models.detection.roi_heads.paste_masks_in_image",
    "torchvision.models.detection.transform.paste_masks_in_image",
)
def _paste_masks(
    stock: Kernel,
    masks: torch.Tensor,
    boxes: torch.Tensor,
    img_shape: Sequence[int],
    padding: int = 1,
) -> torch.Tensor:
    from torchvision.models.detection import roi_heads

    fits = masks.ndim == 4 and masks.numel() and boxes.shape == (len(masks), 4)
    is_served = masks.is_floating_point() and masks.dtype != torch.float64
    if not (fits and is_served and _is_ours(masks, boxes)) or torch.compiler.is_compiling():
        return stock(masks, boxes, img_shape, padding)
    padded, scale = roi_heads.expand_masks(masks, padding)
    corners = roi_heads.expand_boxes(boxes, scale).long()
    return _paste(padded[:, 0], corners, *map(int, img_shape))[:, None]
