"""Count the elements that our modules for a TPU gather or scatter one by one, at real sizes.

python -m tests.tpu.gathers
"""

import functools
import sys

from .pretence import pretend  # isort: skip (first, as it sets XLA's flags)

import torch
import torch.nn.functional as F

import torch_bridge

from .census import moved_one_by_one
from .detection import AT_REAL_SIZES


def floats(*shape):
    return torch.zeros(shape, device="xla").requires_grad_()


def longs(*shape):
    return torch.zeros(shape, dtype=torch.int64, device="xla")


def class_weights(count):
    return floats(count).detach()


def on_zeros(fn, *specs):
    operands = (torch.zeros(shape, dtype=dtype, device="xla") for shape, dtype in specs)
    return fn(*(x.requires_grad_(x.is_floating_point()) for x in operands))


# Nothing is executed, so the sizes cost nothing.
CASES = {
    "ResNet-50: `max_pool2d`, 3 x 3": lambda: F.max_pool2d(floats(32, 64, 112, 112), 3, 2, 1),
    "ResNet-50: `max_pool2d`, 5 x 5": lambda: F.max_pool2d(floats(32, 512, 20, 20), 5, 1, 2),
    "ResNet-50: `topk` of the classes": lambda: floats(32, 1000).topk(5).values,
    "Segmentation: bilinear resizing": lambda: F.interpolate(
        floats(8, 21, 65, 65), (513, 513), mode="bilinear"
    ),
    "Segmentation: weighted `nll_loss`": lambda: F.nll_loss(
        floats(8, 21, 513, 513), longs(8, 513, 513), class_weights(21)
    ),
    "Segmentation: `scatter_reduce`": lambda: (
        floats(8, 21)
        .detach()
        .scatter_reduce(1, longs(8, 513 * 513), floats(8, 513 * 513).detach(), "amax")
    ),
    "Segmentation: `bucketize`": lambda: torch.bucketize(
        floats(8, 513, 513).detach(), class_weights(256)
    ),
    "Language model: weighted `cross_entropy`": lambda: F.cross_entropy(
        floats(4096, 50257), longs(4096), class_weights(50257)
    ),
    "Language model: `topk` of the logits": lambda: floats(4096, 50257).topk(50).values,
    **{f"Detection: {k}": functools.partial(on_zeros, *case) for k, case in AT_REAL_SIZES.items()},
}


def counts(modules):
    for name, case in CASES.items():
        seen, result = len(modules), case()
        if result.requires_grad:
            result.backward(result.detach())
        assert len(modules) > seen, name
        yield name, sum(moved_one_by_one(text) for _, text in modules[seen:])


def main():
    modules = pretend()
    with torch_bridge.enabled():
        found = dict(counts(modules))
    print("| Forward and backward | Elements moved one by one |\n| --- | ---: |")
    print(*(f"| {name} | {count:,} |" for name, count in found.items()), sep="\n")
    return any(found.values())


if __name__ == "__main__":
    sys.exit(main())
