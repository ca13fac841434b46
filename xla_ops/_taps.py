"""Linear maps along one axis, in which each result is a weighted sum of a few elements."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xla_ops._derivatives import with_derivative_of
from xla_ops._predicates import isfinite, isnan

# Up to here each tap is a gather of its own, which XLA fuses into one pass.
_FEW_TAPS = 4
_LARGEST_MATRIX = 2**24
# Building the matrix pays only over many lines. This bounds its comparisons for each element.
_MOST_COMPARISONS = 64


class Taps(NamedTuple):
    """Result `i` along `axis` is the sum over `k` of `weights[i, k] * x[indices[i, k]]`.

    Attributes:
        axis: The axis, counted from the end.
        length: The length of the input along it.
        indices: In range, even where they are not `used`.
        weights: A NaN or infinity spoils the result even under a weight of 0, as on the CPU.
        used: Which taps count, for rows of different lengths. None means all.
    """

    axis: int
    length: int
    indices: Any
    weights: Any
    used: Any = None

    def apply(self, x: Array) -> Array:
        return self._by_platform(x, transposed=False)

    def apply_transposed(self, grad: Array) -> Array:
        return self._by_platform(grad, transposed=True)

    def _by_platform(self, x: Array, *, transposed: bool) -> Array:
        """A TPU gathers single elements slowly, and multiplies matrices quickly."""
        sparse = self._scatter if transposed else self._gather
        lines = x.size // max(x.shape[self.axis], 1)
        elements, entries = (
            lines * (self.length + len(self.indices)),
            self.length * len(self.indices),
        )
        too_many = entries * self.indices.shape[1] > _MOST_COMPARISONS * elements
        if x.dtype != np.float32 or entries > _LARGEST_MATRIX or too_many:
            return sparse(x)
        dense = functools.partial(self._multiply, transposed=transposed)
        return lax.platform_dependent(x, tpu=dense, default=sparse)

    def _gather(self, x: Array) -> Array:
        def terms(chosen: int | slice) -> Array:
            def aligned(table: Any) -> Any:
                return table[:, chosen][(..., *[None] * (-self.axis - 1))]

            taken = jnp.take(x, self.indices[:, chosen], self.axis, mode="clip")
            product = taken * aligned(self.weights).astype(x.dtype)
            return product if self.used is None else jnp.where(aligned(self.used), product, 0)

        count = self.indices.shape[1]
        if count <= _FEW_TAPS:
            return functools.reduce(lax.add, map(terms, range(count)))
        return terms(slice(None)).sum(self.axis)

    def _scatter(self, grad: Array) -> Array:
        shape = list(grad.shape)
        shape[self.axis] = self.length
        return jax.vjp(self._gather, jnp.zeros(shape, grad.dtype))[1](grad)[0]

    def _multiply(self, x: Array, *, transposed: bool) -> Array:
        """The map as a matrix. Its zeros would spread NaN, so what is not finite goes apart."""
        hits = self.indices[..., None] == jnp.arange(self.length, dtype=np.int32)
        if self.used is not None:
            hits &= self.used[..., None]
        weights = jnp.asarray(self.weights, x.dtype)[..., None]

        def times(matrix: Array, x: Array, **options: Any) -> Array:
            axes: Any = ([x.ndim + self.axis], [0 if transposed else 1]), ([], [])
            return jnp.moveaxis(lax.dot_general(x, matrix, axes, **options), -1, self.axis)

        def reaches(chosen: Array, marked: Array) -> Array:
            matrix = (hits & chosen).any(1)
            return times(matrix.astype(jnp.bfloat16), marked.astype(jnp.bfloat16)) > 0

        matrix = jnp.where(hits, weights, 0).sum(1)
        exactly = functools.partial(times, matrix, precision="highest")
        high, low = ((x == limit) | isnan(x) for limit in (jnp.inf, -jnp.inf))
        up = reaches(weights >= 0, high) | reaches(weights <= 0, low)
        down = reaches(weights >= 0, low) | reaches(weights <= 0, high)
        total = exactly(jnp.where(isfinite(x), x, 0))
        total = jnp.where(up, jnp.where(down, jnp.nan, jnp.inf), jnp.where(down, -jnp.inf, total))
        return with_derivative_of(exactly(x), total)
