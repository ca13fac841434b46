"""The distributions of random operators; never their exact numbers."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ..cells import Column, Trial
from ..placement import Place, device_of, unmoved

DRAWS = 2**17
STANDARD_ERRORS = 6
SAME = "the CPU's distribution"
DTYPES = ("float32", "bfloat16", "float16")
# Each is given DRAWS ones.
SAMPLERS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "rand": torch.rand_like,
    "randn": torch.randn_like,
    "randint": lambda x: torch.randint_like(x, -3, 200),
    "uniform": lambda x: x.uniform_(-2, 5),
    "normal": lambda x: torch.normal(x[:1], x * 2),
    "bernoulli": lambda x: x.bernoulli_(0.3),
    "bernoulli.rare": lambda x: x.bernoulli_(0.001),
    "bernoulli.tensor": lambda x: torch.bernoulli(x * 0.002),
    "dropout": lambda x: F.dropout(x, 0.1),
    "dropout.rare": lambda x: F.dropout(x, 0.003),
    "native_dropout": lambda x: torch.native_dropout(x, 0.2, True)[0],
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.2, True),
    "dropout1d": lambda x: F.dropout1d(x.view(-1, 2, 1), 0.2),
    "exponential": lambda x: x.exponential_(2),
    "geometric": lambda x: x.geometric_(0.2),
    "cauchy": lambda x: x.cauchy_().clamp(-50, 50),
    "log_normal": lambda x: x.log_normal_(0, 0.5),
    "poisson": lambda x: torch.poisson(x * 3),
    "poisson.rare": lambda x: torch.poisson(x * 0.002),
    "poisson.large": lambda x: torch.poisson(x * 150),
    "binomial": lambda x: torch.binomial(x * 12, x * 0.7),
    "binomial.large": lambda x: torch.binomial(x * 200, x * 0.3),
    "gamma": lambda x: torch._standard_gamma(x * 2.5),
    "gamma.small": lambda x: torch._standard_gamma(x * 0.02).log(),
    "dirichlet": lambda x: torch._sample_dirichlet(x.view(-1, 2).cumsum(1) / 4)[:, 0],
    "rrelu": lambda x: F.rrelu(-x, training=True),
    "gumbel_softmax": lambda x: F.gumbel_softmax(x.view(-1, 4).cumsum(1)).argmax(1),
    "multinomial": lambda x: torch.multinomial(x[:600], 2**14, True),
    "multinomial.distinct": lambda x: torch.multinomial(x.view(-1, 8).cumsum(1), 2)[:, 1],
    "randperm": lambda x: torch.randperm(DRAWS, device=x.device).diff(),
}


class Sampling(NamedTuple):
    sampler: Callable[[torch.Tensor], torch.Tensor]
    dtype: torch.dtype

    def draws(self, device: torch.device) -> torch.Tensor:
        return self.sampler(torch.ones(DRAWS, dtype=self.dtype, device=device)).cpu()


def trials(sampling: Sampling, rng: random.Random) -> Iterator[Trial]:
    run = partial(_beside_cpu, sampling)
    try:
        cpu_agrees_with_itself = run(unmoved) == SAME
    except NotImplementedError:  # the CPU has no such sampler for this dtype
        return
    if cpu_agrees_with_itself:
        yield Trial("distribution", sampling.dtype, run)


def _beside_cpu(sampling: Sampling, place: Place) -> str:
    got = sampling.draws(device_of(place))
    return _compare(got, sampling.draws(torch.device("cpu")), sampling.dtype)


def _compare(got: torch.Tensor, want: torch.Tensor, dtype: torch.dtype) -> str:
    """Compare the shares of the two sets of draws that lie below each of the CPU's values."""
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"{got.dtype}{list(got.shape)}"
    got, want = (t.double().flatten().sort().values for t in (got, want))
    if not got.isfinite().all() and want.isfinite().all():
        return f"{int((~got.isfinite()).sum())} draws are not finite"
    # Rounding may differ, so each of the CPU's values stands for a small interval.
    slack = 2 * torch.finfo(dtype).eps * want.abs().clamp_min(1)
    for one, other in ((got, want), (want, got)):
        low, high = _share_up_to(want, one), _share_up_to(want + slack, other)
        variance = (low * (1 - low) + high * (1 - high)).clamp_min(4 / len(want)) / len(want)
        errors = (low - high) / variance.sqrt()
        if errors.max() > STANDARD_ERRORS:
            return f"{errors.max():.0f} standard errors off near {want[errors.argmax()]:.4g}"
    return SAME


def _share_up_to(bounds: torch.Tensor, sorted_draws: torch.Tensor) -> torch.Tensor:
    return torch.searchsorted(sorted_draws, bounds, right=True) / len(sorted_draws)


COLUMN = Column(
    {
        f"{name}.{dtype}": Sampling(sampler, getattr(torch, dtype))
        for name, sampler in SAMPLERS.items()
        for dtype in DTYPES
    },
    trials,
)
