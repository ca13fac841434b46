"""Eager CPU PyTorch as the live reference, and the inputs that it is asked about."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

from torch_bridge._dispatch.examples import edge_values

# A few units in the last place. Integers, indices, NaN and infinities must be equal.
TOLERANCE = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float32: 2e-5, torch.float64: 1e-12}


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def to_jax(tensor):
    wide = tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor
    return jnp.asarray(wide.numpy().astype(jnp.dtype(name_of(tensor.dtype))))


def to_cpu(value):
    """A CPU tensor from a tensor, a JAX array or a number."""
    if not isinstance(value, jax.Array):
        return torch.as_tensor(value).detach().cpu()
    host = np.array(value)
    wide = host if host.dtype.isbuiltin == 1 else host.astype(np.float32)
    return torch.from_numpy(wide).to(getattr(torch, host.dtype.name))


def assert_same(got, want):
    """Equal in structure, dtype and shape, and in value to within rounding."""
    for mine, theirs in zip(tree_leaves(got), tree_leaves(want), strict=True):
        mine, theirs = to_cpu(mine), to_cpu(theirs)
        margin = TOLERANCE.get(theirs.dtype.to_real(), 0)
        torch.testing.assert_close(mine, theirs, rtol=margin, atol=margin, equal_nan=True)


def operand_pairs(dtype):
    """Edge values, ordinary ones, an empty matrix and a 0-d tensor, each with a second operand."""
    edges = edge_values(dtype)
    ordinary = (torch.randn(4, 6, generator=torch.Generator().manual_seed(0)) * 4).to(
        dtype if dtype.is_signed else torch.int8
    )
    pairs = [(x.to(dtype), x.to(dtype).roll(7)) for x in (edges, ordinary)]
    return [*pairs, (edges[:0], edges[:0]), (edges[0, 2], edges[3, 0])]


def matrices(dtype):
    """A strategy for 4 x 6 tensors that are rich in ties and in the edges of `dtype`."""
    if dtype.is_floating_point:
        edges = [math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0]
        values = st.sampled_from(edges) | st.integers(-32, 32).map(lambda n: n / 4)
    else:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        values = st.sampled_from([low + 1, high - 1, high, high // 3]) | st.integers(-7, 7)
    rows = st.lists(values, min_size=24, max_size=24)
    return rows.map(lambda row: torch.tensor(row, dtype=dtype).reshape(4, 6))


@functools.cache
def drawn_pairs(dtype):
    """Pairs of `matrices`. Drawing costs more than running an op, so every op gets the same."""
    pairs = []

    @given(st.tuples(matrices(dtype), matrices(dtype)))
    def draw(pair):
        pairs.append(pair)

    draw()
    return pairs


def with_gradient(fn, x, y):
    """The gradient for `x` of the first result of `fn`, with a cotangent that is not uniform."""
    # At NaN the CPU's vector loops disagree with its scalar ones, which gaps in `x` select.
    x = torch.stack([x, x], -1)[..., 0].requires_grad_()
    result = tree_leaves(fn(x, y))[0]
    return torch.autograd.grad(result, x, cotangent_for(result).to(x.device))[0]


def cotangent_for(result):
    return (torch.arange(result.numel()) % 3 + 1).to(result.dtype).reshape(result.shape)
