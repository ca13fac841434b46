"""Random draws. They stay torch_xla's own, so that they follow its seed.

Each op is intercepted, because checking its arguments on the CPU would use up the CPU's generator.
A draw from a `generator` is made on the host, and is right as it is. Under XLA_USE_BF16 no
tensor holds float32, so there the draws start from torch_xla's random integers.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from torch_bridge._dispatch.dtypes import HALVES, WIDE_FLOATS
from torch_bridge._dispatch.examples import with_gradient
from torch_bridge._dispatch.fix import Fix, Kernel, host_op
from torch_bridge._fixes.arguments import aten
from torch_bridge._graph.plans import spliced
from torch_bridge._graph.splice import is_downcasting, is_on_xla
from xla_ops.internal import draws

_bernoulli_of = spliced(draws.bernoulli)
_exponential_of = spliced(draws.exponential)
_with_replacement = spliced(draws.with_replacement)
_without_replacement = spliced(draws.without_replacement, static=["count"])


def _many(x: torch.Tensor) -> torch.Tensor:
    return x.new_ones(2**15)


def _needs_bits(x: torch.Tensor, generator: Any) -> bool:
    return generator is None and is_on_xla(x) and x.is_floating_point() and is_downcasting()


def _bits(like: torch.Tensor, shape: Sequence[int] | None = None) -> torch.Tensor:
    blank = like.new_empty(like.shape if shape is None else shape, dtype=torch.int32)
    return blank.random_(0, draws.LEVELS)


def _check_probability(name: str, p: float) -> None:
    if not 0 <= p <= 1:
        raise RuntimeError(f"{name} expects p to be in [0, 1], but got p={p}")


bernoulli = Fix(
    "bernoulli",
    "draws with a few bits for 16-bit types, so dropout at 0.003 drops nothing",
    dtypes=HALVES,
    example=lambda x: _many(x).bernoulli_(0.001).count_nonzero() < 90,
)


@bernoulli.wrap(aten.bernoulli.default)
def _bernoulli(stock: Kernel, self: torch.Tensor, generator: Any) -> torch.Tensor:
    if _needs_bits(self, generator):
        return _bernoulli_of(_bits(self), self).to(self.dtype)
    if generator is not None or self.dtype not in HALVES:
        return stock(self, generator)
    return stock(self.float(), None).to(self.dtype)


@bernoulli.wrap(aten.bernoulli.p)
def _bernoulli_p(stock: Kernel, self: torch.Tensor, p: float, generator: Any) -> torch.Tensor:
    _check_probability("bernoulli_", p)
    if generator is None and is_downcasting():
        return (_bits(self) < round(p * draws.LEVELS)).to(self.dtype)
    if generator is not None or self.dtype in WIDE_FLOATS:
        return stock(self, p, generator)
    return stock(self.float(), p, None).to(self.dtype)


@bernoulli.wrap(aten.bernoulli.Tensor)
def _bernoulli_tensor(
    stock: Kernel, self: torch.Tensor, p: torch.Tensor, generator: Any
) -> torch.Tensor:
    if _needs_bits(p, generator) and torch.broadcast_shapes(self.shape, p.shape) == self.shape:
        return _bernoulli_of(_bits(self), p).to(self.dtype)
    return stock(self, p.float() if generator is None and p.dtype in HALVES else p, generator)


native_dropout = Fix(
    "native_dropout",
    "scales by 1 / p, and its mask is not bool; `torch.compile` uses it for every dropout",
    dtypes=(torch.float32,),
    example=lambda x: torch.native_dropout(_many(x), 0.2, True)[0].max(),
)


@native_dropout.wrap(aten.native_dropout.default)
def _native_dropout(
    input: torch.Tensor, p: float, train: bool | None
) -> tuple[torch.Tensor, torch.Tensor]:
    if train is False:
        return input.clone(), torch.ones_like(input, dtype=torch.bool)
    _check_probability("native_dropout", p)
    if not (input.is_floating_point() or input.is_complex()):
        raise RuntimeError(f"native_dropout cannot scale a tensor of {input.dtype}")
    kept = aten.bernoulli.p(input.new_empty(input.shape, dtype=torch.float32), 1 - p)
    scaled = input * kept * (0.0 if p == 1 else 1 / (1 - p))
    return scaled.to(input.dtype), kept.bool()


uniform = Fix(
    "uniform",
    "rounds 16-bit draws up to the bound that they exclude, so `rand` gives 1",
    dtypes=HALVES,
    example=lambda x: torch.rand_like(_many(x)).max() < 1,
)


@uniform.wrap(aten.uniform.default)
def _uniform(
    stock: Kernel, self: torch.Tensor, from_: float, to: float, generator: Any
) -> torch.Tensor:
    drawn = stock(self, from_, to, generator)
    is_narrowed = self.dtype not in HALVES and _needs_bits(self, generator)
    held = torch.bfloat16 if is_narrowed else self.dtype
    if generator is not None or held not in HALVES:
        return drawn
    return drawn.clamp(max=_last_value(from_, to, held))


@uniform.wrap(aten.uniform_.default)
def _uniform_(stock: Kernel, self: torch.Tensor, *options: Any) -> torch.Tensor:
    """`rand` and `rand_like` draw in place."""
    drawn = _uniform(stock, self, *options)
    return self if drawn is self else self.copy_(drawn)


@functools.lru_cache(maxsize=256)
def _last_value(low: float, high: float, dtype: torch.dtype) -> float:
    start, end = (torch.tensor(bound, dtype=dtype, device="cpu") for bound in (low, high))
    return torch.nextafter(end, start).item()


exponential = Fix(
    "exponential",
    "gives infinities in 16-bit types; never draws below 1e-5; can reuse the shape of an "
    "earlier draw",
    dtypes=HALVES,
    example=lambda x: _many(x).exponential_().isfinite().all(),
)


@exponential.wrap(aten.exponential.default)
def _exponential(stock: Kernel, self: torch.Tensor, lambd: float, generator: Any) -> torch.Tensor:
    """torch_xla leaves the shape out of this draw's hash, but not out of `uniform`'s."""
    if generator is not None or not (self.is_floating_point() and lambd > 0):
        return stock(self, lambd, generator)
    if _needs_bits(self, generator):
        return _exponential_of(_bits(self), lambd).to(self.dtype)
    wide = self.float() if self.dtype in HALVES else self
    above_zero = torch.finfo(wide.dtype).eps / 4  # callers take the logarithm of a draw
    return (aten.uniform(wide, above_zero, 1).neg().log1p() / -lambd).to(self.dtype)


multinomial = Fix(
    "multinomial",
    "sums 16-bit weights in 16 bits, so it never draws many of the classes",
    on_host=True,
    dtypes=(torch.bfloat16,),
    example=lambda x: (
        len(torch.multinomial(x.new_ones(600), 3000, True).cpu().unique()) > 560,
        torch.multinomial(x[3].abs(), 5).sort().values,
    ),
)


@multinomial.wrap(aten.multinomial.default)
def _multinomial(
    stock: Kernel, self: torch.Tensor, num_samples: int, replacement: bool, generator: Any
) -> torch.Tensor:
    weights = self.float() if generator is None and self.dtype in HALVES else self
    is_sound = self.is_floating_point() and self.ndim in (1, 2) and self.numel()
    if is_sound and _needs_bits(self, generator):
        if replacement and num_samples > 0:
            return _with_replacement(_bits(self, (*self.shape[:-1], num_samples)), self)
        if 0 < num_samples <= self.shape[-1]:
            return _without_replacement(_bits(self), self, num_samples)
    if generator is not None or replacement or not (is_sound and 1 < num_samples <= self.shape[-1]):
        return stock(weights, num_samples, replacement, generator)
    # A race in which each class arrives at its own rate: the first to arrive are the draws.
    times = aten.exponential(weights)
    return (weights.log() - times.log()).topk(num_samples).indices


rrelu = host_op(
    "rrelu",
    dtypes=WIDE_FLOATS,
    example=with_gradient(lambda x: F.rrelu(x.clone(), 0.25, 0.25, training=True)),
)


@rrelu.wrap(aten.rrelu_with_noise_functional.default)
def _rrelu_with_noise(
    stock: Kernel,
    self: torch.Tensor,
    noise: torch.Tensor,
    lower: float,
    upper: float,
    training: bool,
    generator: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    if not training:
        return F.leaky_relu(self, (lower + upper) / 2), noise.clone()
    if not self.is_floating_point():
        return stock(self, noise, lower, upper, training, generator)
    slopes = aten.uniform(self.float(), lower, upper, generator=generator).to(self.dtype)
    noise = torch.where(self <= 0, slopes, 1)
    return self * noise, noise


randperm = host_op(
    "randperm",
    dtypes=(torch.int32,),
    example=lambda x: torch.randperm(5, dtype=x.dtype, device=x.device).sort().values,
)


@randperm.wrap(aten.randperm.default)
def _randperm(stock: Kernel, n: int, dtype: torch.dtype | None, *options: Any) -> torch.Tensor:
    if dtype == torch.int32 and 0 < n <= 2**31:
        return stock(n, torch.int64, *options).to(dtype)
    return stock(n, dtype, *options)


normal = Fix(
    "normal",
    "fails unless `mean` has the shape of the result",
    dtypes=(torch.float32,),
    example=lambda x: torch.normal(x[3], torch.zeros_like(x)),
)


@normal.wrap(aten.normal.Tensor_Tensor)
def _normal(stock: Kernel, mean: torch.Tensor, std: torch.Tensor, generator: Any) -> torch.Tensor:
    if mean.shape != std.shape:
        shape = torch.broadcast_shapes(mean.shape, std.shape)
        mean, std = torch.expand_copy(mean, shape), torch.expand_copy(std, shape)
    return stock(mean, std, generator)
