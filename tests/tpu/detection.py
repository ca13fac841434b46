"""The cases of torchvision's ops for each check. There are none where it is not installed."""

import functools

import torch

import torch_bridge.ops
from torch_bridge._dispatch.examples import with_gradient
from torch_bridge._fixes.libraries.vision_ops import TORCHVISION

FORMS, AT_REAL_SIZES = {}, {}

if TORCHVISION.is_known():
    from torchvision import ops
    from torchvision.models.detection import roi_heads

    def pooled(pool, dtype=torch.float32, **options):
        def example(x):
            boxes = x.new_tensor([[0, 0.5, 0, 4, 3], [0, 3, 2, 9, 3]])
            return pool(x.expand(1, 8, 4, 6).to(dtype), boxes.to(dtype), 2, **options)

        return with_gradient(example)

    def with_boxes(pool, size, **options):
        return lambda x, boxes: pool(x, boxes.float(), size, **options)

    def deformed(x, offset, weight, mask):
        return ops.deform_conv2d(x, offset, weight, padding=1, mask=mask)

    FORMS = {
        "roi_align by rows": pooled(ops.roi_align, sampling_ratio=2, aligned=True),
        "roi_pool of float16": pooled(ops.roi_pool, torch.float16),
    }
    FEATURES, BOXES = ((2, 256, 200, 300), torch.float32), ((512, 5), torch.int32)
    # A function, and the shape and dtype of each operand.
    AT_REAL_SIZES = {
        "roi_align": (with_boxes(ops.roi_align, 7, sampling_ratio=2), FEATURES, BOXES),
        "roi_align, adaptive": (with_boxes(ops.roi_align, 14), FEATURES, BOXES),
        "roi_align of masks": (
            with_boxes(ops.roi_align, 28),
            *(((8, 1, 800, 1200), torch.float32), BOXES),
        ),
        "pasting masks": (
            lambda masks, boxes: roi_heads.paste_masks_in_image(masks, boxes.float(), (800, 1200)),
            *(((100, 1, 28, 28), torch.float32), ((100, 4), torch.int32)),
        ),
        "roi_pool": (with_boxes(ops.roi_pool, 7), FEATURES, BOXES),
        "deform_conv2d": (
            deformed,
            FEATURES,
            *((s, torch.float32) for s in [(2, 18, 200, 300), (256, 256, 3, 3), (2, 9, 200, 300)]),
        ),
    }

# torchvision's own would run the graph, to size its result.
AT_REAL_SIZES["nms"] = (
    functools.partial(torch_bridge.ops.nms, iou_threshold=0.7),
    *(((20_000, 4), torch.float32), ((20_000,), torch.float32)),
)
