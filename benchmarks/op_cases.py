"""The ops to time: each as torch calls it, with the nearest function of JAX's own."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import torch
import torch.nn.functional as F
from jax import image, lax, nn


class Case(NamedTuple):
    """Both functions take two matrices of one shape and dtype."""

    name: str
    in_torch: Callable[..., Any]
    in_jax: Callable[..., Any] | None
    dtype: torch.dtype = torch.float32


def unary(name: str, in_jax: Any, *args: Any, dtype: torch.dtype = torch.float32) -> Case:
    fn = getattr(torch, name, None) or getattr(F, name)
    return Case(name, lambda x, y: fn(x, *args), in_jax and (lambda x, y: in_jax(x, *args)), dtype)


def binary(name: str) -> Case:
    return Case(name, getattr(torch, name), getattr(jnp, name))


def backward(name: str, fn: Callable[[torch.Tensor], torch.Tensor]) -> Case:
    def gradient(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        result = fn(x := x.detach().requires_grad_())
        return torch.autograd.grad(result, x, result.detach())[0]

    return Case(f"{name} with backward", gradient, None)


def images(x: Any) -> Any:
    return x.reshape(-1, 16, 64, 64)


def slots(x: torch.Tensor) -> torch.Tensor:
    return (x.abs() * 100).long() % len(x)


def pooled(x: Any, start: float, combine: Any) -> Any:
    return lax.reduce_window(images(x), start, combine, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")


def resizing(mode: str) -> Case:
    return Case(
        f"upsample_{mode}",
        lambda x, y: F.interpolate(images(x), (128, 128), mode=mode),
        lambda x, y: image.resize(images(x), (x.size // 2**16, 16, 128, 128), mode),
    )


def ctc(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """Sequences of 256 steps and 512 classes, with 40 labels each."""
    scores = x.reshape(256, -1, 512)
    count = scores.shape[1]
    return F.ctc_loss(scores, slots(y)[:count, :40] % 511 + 1, [256] * count, [40] * count)


def warped(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return F.grid_sample(images(x), images(y)[:, :2].movedim(1, 3) / 2, align_corners=False)


def dominant(x: torch.Tensor) -> torch.Tensor:
    """A corner of `x`, with a diagonal that is large enough for a Cholesky factor."""
    return x[:512, :512] + 512 * torch.eye(512, device=x.device)


NEG = unary("neg", jnp.negative)
ELEMENTWISE = [
    unary("nan_to_num", jnp.nan_to_num),
    unary("isposinf", jnp.isposinf),
    unary("isneginf", jnp.isneginf),
    unary("signbit", jnp.signbit),
    unary("relu", nn.relu),
    unary("threshold", None, 0.5, 2.0),
    unary("hardtanh", nn.hard_tanh),
    unary("hardsigmoid", nn.hard_sigmoid),
    unary("hardswish", nn.hard_swish),
    unary("softshrink", None),
    unary("elu", nn.elu),
    unary("selu", nn.selu),
    unary("celu", nn.celu),
    unary("gelu", nn.gelu),
    unary("logsigmoid", nn.log_sigmoid),
    unary("logit", None),
    unary("clamp", jnp.clip, -0.5, 0.5),
    unary("mul", jnp.multiply, 2.5),
    unary("div", jnp.divide, 2.5),
    unary("gt", jnp.greater, 2.5),
    unary("floor_divide", jnp.floor_divide, 2.5),
    unary("remainder", jnp.remainder, 2.5),
    unary("floor_divide", jnp.floor_divide, 7, dtype=torch.int32),
    unary("pow", None, 3, dtype=torch.int32),
    unary("bitwise_right_shift", jnp.right_shift, 3, dtype=torch.int32),
    *(unary(name, None) for name in ["lgamma", "digamma", "exp2", "sinc", "i0"]),
    Case("polar", torch.polar, None),
    Case("lerp", lambda x, y: x.lerp(y, 0.25), None),
    *map(binary, ["maximum", "fmax", "copysign", "nextafter", "heaviside", "hypot", "logaddexp"]),
]
SCANS_AND_SORTS = [
    unary("cumsum", jnp.cumsum, 1),
    unary("cumprod", jnp.cumprod, 1),
    unary("cummin", lax.cummin, 1),
    unary("logcumsumexp", lax.cumlogsumexp, 1),
    unary("sort", jnp.sort, 1),
    unary("topk", lax.top_k, 8),
    unary("kthvalue", None, 8),
    unary("median", jnp.median, 1),
    unary("histc", None),
    Case("mode", lambda x, y: x.mode(1), None, torch.int32),
    Case("nonzero_static", lambda x, y: (x > 0).nonzero_static(size=x.numel() // 2), None),
    Case("isin", torch.isin, lambda x, y: jnp.isin(x, y, method="binary_search")),
    Case(
        "searchsorted",
        lambda x, y: torch.searchsorted(y.abs().flatten().cumsum(0), x.abs() * x.numel() / 4),
        lambda x, y: jnp.searchsorted(jnp.abs(y).cumsum(), jnp.abs(x) * x.size / 4),
    ),
]
OTHERS = [
    unary("amax", jnp.max, 1),
    unary("max", jnp.max, 1),
    unary("argmax", jnp.argmax, 1),
    unary("nansum", jnp.nansum, 1),
    unary("prod", jnp.prod, 1),
    unary("var", jnp.var, 1),
    unary("std", jnp.std, 1),
    unary("count_nonzero", jnp.count_nonzero, 1),
    unary("logsumexp", nn.logsumexp, 1),
    unary("sum", jnp.sum, 1, dtype=torch.bfloat16),
    unary("softmax", nn.softmax, 1, dtype=torch.bfloat16),
    unary("log_softmax", nn.log_softmax, 1, dtype=torch.bfloat16),
    Case("vector_norm", lambda x, y: x.norm(dim=1), lambda x, y: jnp.linalg.norm(x, axis=1)),
    Case("layer_norm", lambda x, y: F.layer_norm(x, x.shape[1:]), lambda x, y: nn.standardize(x)),
    Case("group_norm", lambda x, y: F.group_norm(images(x), 4), None),
    Case("batch_norm", lambda x, y: F.batch_norm(images(x), None, None, training=True), None),
    Case("nll_loss", lambda x, y: F.nll_loss(x, slots(y[:, 0])), None),
    Case("smooth_l1_loss", F.smooth_l1_loss, None),
    Case("huber_loss", F.huber_loss, None),
    Case("ctc_loss", ctc, None),
    Case("weight_norm", lambda x, y: torch._weight_norm(x, y[:, :1]), None),
    unary("renorm", None, 2, 0, 1.0),
    Case("masked assignment", lambda x, y: x.index_put([y > 0], x[0, 0]), None),
    Case("fft", lambda x, y: torch.fft.rfft(x), lambda x, y: jnp.fft.rfft(x)),
    Case("cholesky", lambda x, y: torch.linalg.cholesky(dominant(x)), None),
    Case(
        "solve_triangular",
        lambda x, y: torch.linalg.solve_triangular(dominant(x), y[:512], upper=True),
        None,
    ),
    Case(
        "max_pool",
        lambda x, y: F.max_pool2d(images(x), 2),
        lambda x, y: pooled(x, -jnp.inf, lax.max),
    ),
    Case("avg_pool", lambda x, y: F.avg_pool2d(images(x), 2), lambda x, y: pooled(x, 0.0, lax.add)),
    *map(resizing, ["nearest", "bilinear", "bicubic"]),
    Case("adaptive_avg_pool", lambda x, y: F.adaptive_avg_pool2d(images(x), 7), None),
    Case("grid_sample", warped, None),
    Case("unfold", lambda x, y: F.unfold(images(x), 3, stride=2), None),
    Case("scatter_reduce amax", lambda x, y: x.scatter_reduce(0, slots(y), y, "amax"), None),
    Case("scatter_reduce mean", lambda x, y: x.scatter_reduce(0, slots(y), y, "mean"), None),
    Case("index_reduce", lambda x, y: x.index_reduce(0, slots(y[:, 0]), y, "amax"), None),
    backward("elu", F.elu),
    backward("gelu", F.gelu),
    backward("glu", F.glu),
    backward("layer_norm", lambda x: F.layer_norm(x, x.shape[1:])),
    backward("batch_norm", lambda x: F.batch_norm(images(x), None, None, training=True)),
    backward("adaptive_avg_pool", lambda x: F.adaptive_avg_pool2d(images(x), 7)),
    backward("antialias", lambda x: F.interpolate(images(x), 32, mode="bilinear", antialias=True)),
    backward("max_pool", lambda x: F.max_pool2d(images(x), 3, 2, 1)),
]
