"""The draws that torch_xla makes on the host, and their gradients.

Each starts from one draw of torch_xla's, so it follows the device's seed as that does. A draw from
a `generator` stays on the host. As in `random.py`, the CPU checks no call.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from torch_bridge._dispatch.dtypes import FLOATS, INTEGERS, WIDE_FLOATS
from torch_bridge._dispatch.fix import Kernel, host_op
from torch_bridge._fixes.arguments import aten
from torch_bridge._fixes.ops.host_bound import holds_floats, is_plain, is_refused_half
from torch_bridge._graph.plans import spliced
from xla_ops.internal import distributions, draw_gradients

# On the host these draws follow `torch.manual_seed`, so they must here.
_draw = functools.partial(host_op, needs=("manual_seed",))
# No float32 exponential draw of ours is larger.
_LONGEST_WAIT = 23


def _sampler(draw: Callable[..., Any]) -> Callable[..., torch.Tensor]:
    call = spliced(draw)

    def sample(first: torch.Tensor, *others: Any) -> torch.Tensor:
        return call(first.new_empty(2, dtype=torch.int32).random_(0, 2**31 - 1), first, *others)

    return sample


_gamma_of = _sampler(distributions.gamma)
_dirichlet_of = _sampler(distributions.dirichlet)
_poisson_of = _sampler(distributions.poisson)
_binomial_of = _sampler(distributions.binomial)
_cauchy_like = _sampler(distributions.cauchy)
_log_normal_like = _sampler(distributions.log_normal)
_geometric_like = _sampler(distributions.geometric)


def _many(x: torch.Tensor, value: float = 0) -> torch.Tensor:
    return x.new_full((2**11, 2), value)


def _have_median(draws: torch.Tensor, median: float) -> bool:
    """Whether about half of the draws lie below `median`: to within 9 standard errors."""
    return abs((draws.cpu().double() < median).double().mean().item() - 0.5) < 0.07


gamma = _draw(
    "gamma",
    dtypes=WIDE_FLOATS,
    example=lambda x: (
        _have_median(aten._standard_gamma(_many(x, 2)), 1.678),
        aten._standard_gamma_grad(x[2, 2:5], x[2, 2:5] / 16).float(),  # the CPU approximates it
    ),
)
gamma.lower(aten._standard_gamma_grad.default)(draw_gradients.gamma_gradient)


@gamma.wrap(aten._standard_gamma.default)
def _standard_gamma(stock: Kernel, self: torch.Tensor, generator: Any) -> torch.Tensor:
    if generator is None and holds_floats(self) and not is_refused_half(gamma, self):
        return _gamma_of(self)
    return stock(self, generator)


dirichlet = _draw(
    "dirichlet",
    dtypes=WIDE_FLOATS,
    example=lambda x: (
        _have_median(aten._sample_dirichlet(_many(x, 1)).sub(0.5).abs()[:, 0], 0.25),
        aten._dirichlet_grad(x[2, 2:5] / 16, x[2, 2:5], x[2, 2:5] + 2).float(),
    ),
)
dirichlet.lower(aten._dirichlet_grad.default)(draw_gradients.dirichlet_gradient)


@dirichlet.wrap(aten._sample_dirichlet.default)
def _sample_dirichlet(stock: Kernel, self: torch.Tensor, generator: Any) -> torch.Tensor:
    if generator is None and holds_floats(self) and not is_refused_half(dirichlet, self):
        return _dirichlet_of(self)
    return stock(self, generator)


poisson = _draw(
    "poisson", dtypes=FLOATS, example=lambda x: _have_median(torch.poisson(_many(x, 20.625)), 20.5)
)


@poisson.wrap(aten.poisson.default)
def _poisson(stock: Kernel, self: torch.Tensor, generator: Any) -> torch.Tensor:
    return _poisson_of(self) if generator is None and holds_floats(self) else stock(self, generator)


binomial = _draw(
    "binomial",
    dtypes=WIDE_FLOATS,
    example=lambda x: _have_median(torch.binomial(_many(x, 7), _many(x, 0.5)), 3.5),
)


@binomial.wrap(aten.binomial.default)
def _binomial(
    stock: Kernel, count: torch.Tensor, prob: torch.Tensor, generator: Any
) -> torch.Tensor:
    pairs = zip(reversed(prob.shape), reversed(count.shape), strict=False)
    is_sound = holds_floats(count) and is_plain(prob) and prob.dtype == count.dtype
    fits = is_sound and prob.ndim <= count.ndim and all(size in (1, full) for size, full in pairs)
    if generator is None and fits and not is_refused_half(binomial, count):
        return _binomial_of(count, prob)
    return stock(count, prob, generator)


cauchy = _draw("cauchy", dtypes=FLOATS, example=lambda x: _have_median(_many(x).cauchy_().abs(), 1))


@cauchy.wrap(aten.cauchy.default)
def _cauchy(
    stock: Kernel, self: torch.Tensor, median: float, sigma: float, generator: Any
) -> torch.Tensor:
    if generator is None and holds_floats(self) and sigma > 0:
        return _cauchy_like(self, median, sigma)
    return stock(self, median, sigma, generator)


log_normal = _draw(
    "log_normal", dtypes=FLOATS, example=lambda x: _have_median(_many(x).log_normal_(), math.e)
)


@log_normal.wrap(aten.log_normal.default)
def _log_normal(
    stock: Kernel, self: torch.Tensor, mean: float, std: float, generator: Any
) -> torch.Tensor:
    if generator is None and holds_floats(self) and std > 0:
        return _log_normal_like(self, mean, std)
    return stock(self, mean, std, generator)


geometric = _draw(
    "geometric",
    dtypes=(*FLOATS, torch.int32, torch.int64),
    example=lambda x: _have_median(_many(x).geometric_(0.5), 1.5),
)


@geometric.wrap(aten.geometric.default)
def _geometric(stock: Kernel, self: torch.Tensor, p: float, generator: Any) -> torch.Tensor:
    if generator is None and 0 < p < 1:
        rate = -math.log1p(-p)
        if holds_floats(self) or _holds_counts(self, _LONGEST_WAIT / rate):
            return _geometric_like(self, rate)
    return stock(self, p, generator)


def _holds_counts(x: torch.Tensor, most: float) -> bool:
    """Whether integers up to `most` fit `x`, and the float32 that they are drawn in."""
    return is_plain(x) and x.dtype in INTEGERS and most < min(torch.iinfo(x.dtype).max, 2**24)
