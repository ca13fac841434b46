"""Calls that reach what the fixes' own examples do not: the TPU's forms, and backward ops."""

import torch
import torch.nn.functional as F

from torch_bridge._dispatch.examples import longs, with_gradient

from . import detection


def with_edges_as_gradient(fn):
    """NaN and infinities go through the backward pass too."""

    def example(x):
        result = fn(x := x.detach().requires_grad_())
        cotangent = x.detach().flatten().repeat(result.numel())[: result.numel()]
        return result.detach(), torch.autograd.grad(result, x, cotangent.view_as(result))

    return example


def resized(mode, size, **options):
    return with_edges_as_gradient(
        lambda x: F.interpolate(
            (x / 64).view(2, 1, 2, 6).repeat(1, 1, 2, 2), size, mode=mode, **options
        )
    )


def slots(x):
    return longs(x, 1, 1, 3, 0, 5, 1, 2, 2).view(2, 4)


def dividing(x):
    """Quotients of every size, and some that round to a whole number."""
    generator = torch.Generator().manual_seed(0)
    # Beyond a quotient of 2**127 the CPU's vector loop gives NaN.
    scales = 2.0 ** torch.randint(-55, 55, (2, 999), generator=generator)
    a, b = (torch.randn(2, 999, generator=generator) * scales).to(x.device)
    near = torch.arange(1.0, 999).to(x.device) * 0.1
    exact = a.fmod(b) / b, near // 0.1, near % 0.1
    return *exact, x[:, None] % x, x[:, None] // x, x.fmod(x.flip(0))


def in_float16(*fns):
    return lambda x: [with_gradient(fn)(x[2:].half() / 64) for fn in fns]


def without_autograd(x):
    """Autograd would take these apart."""
    with torch.inference_mode():
        x = x[2:].clone()
        return F.selu(x), torch.ops.aten.std.default(x), torch.ops.aten.std.dim(x, [1])


def weighted_bags(weights):
    table = weights.detach()[2:].repeat(2, 1)
    return F.embedding_bag(slots(table) % 4, table, mode="sum", per_sample_weights=weights[2:, :4])


FORMS = {
    **detection.FORMS,
    "activations": in_float16(F.leaky_relu, lambda x: x.softmax(1) * x, lambda x: x.log_softmax(1)),
    "without autograd": without_autograd,
    "weighted bags": with_gradient(weighted_bags),
    "pooled volumes": with_gradient(lambda x: F.adaptive_avg_pool3d(x.view(1, 2, 3, 4), 3)),
    "scatter_add": lambda x: x[3, 0].scatter_add(0, longs(x, 0)[0], x[3, 1]),
    "nearest": resized("nearest", (3, 17)),
    "bilinear": resized("bilinear", (7, 5), align_corners=True),
    "bicubic": resized("bicubic", (5, 19)),
    "antialias": resized("bilinear", (3, 5), antialias=True),
    "area": resized("area", (3, 5)),
    "division": dividing,
    "scatter": lambda x: x.scatter(1, longs(x, 5, 0, 1, 2).view(2, 2), x.flip(0)),
    "scatter_reduce": lambda x: [
        x.scatter_reduce(1, slots(x), x.flip(0), reduce, include_self=include_self)
        for reduce in ("sum", "prod", "mean", "amax", "amin")
        for include_self in (False, True)
    ],
    "long scatters": lambda x: [
        (line := x.flatten().repeat(3)).scatter(0, longs(x, *range(71), 5), line.flip(0)),
        line.scatter_reduce(0, longs(x, *range(36)).repeat(2), line, "amax"),
    ],
    "scatter of bool": lambda x: (x > 0).scatter(1, slots(x), x < 1),
    "experts": lambda x: with_gradient(
        lambda x: torch._grouped_mm(x[0], x.mT.contiguous()[:, :, :4], longs(x, 1, 4).int())
    )((x[2:] / 64).repeat(4, 4).view(2, 4, 24)),
    "put": lambda x: x.put(slots(x), x[2:, :4], accumulate=True),
    "topk": lambda x: [x.topk(3, 0, largest).values for largest in (False, True)],
    "searchsorted": lambda x: (
        torch.searchsorted(x.sort().values, x),
        torch.isin(x, x.repeat(2, 1)),
    ),
    "large pools": with_gradient(lambda x: F.max_pool2d(x.repeat(1, 7)[None], (2, 20))),
}
