"""Which row of a jagged array each value is in, and moving data between values and rows."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from xla_ops._dtypes import saturating_cast
from xla_ops._promotion import is_exact

# A scatter adds in sequence, so its rounding error grows with the number of terms.
_TERMS_PER_SUM = 32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """The rows of a jagged array. They are in range, in order, and do not overlap.

    Attributes:
        starts: Where each row starts.
        lengths: How many values each row has.
        ids: The row of each value; -1 or `len(starts)` for a value that is in no row.
        has_holes: Whether there can be values between rows, which leaves `ids` unsorted.
    """

    starts: Array
    lengths: Array
    ids: Array
    has_holes: bool = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(offsets: ArrayLike, lengths: ArrayLike | None, size: int) -> "Rows":
        """The rows among `size` values. Bad offsets and lengths are clamped."""
        bounds = lax.cummax(_clamped(offsets, size))
        starts = bounds[:-1]
        if lengths is None:
            return Rows(starts, jnp.diff(bounds), _interval_ids(bounds, size), has_holes=False)
        lengths = jnp.minimum(_clamped(lengths, size), jnp.diff(bounds.at[-1].set(size)))
        ids = _interval_ids(starts, size)
        inside = positions(size) < take(starts + lengths, ids)
        return Rows(starts, lengths, jnp.where(inside, ids, -1), has_holes=True)

    @property
    def inside(self) -> Array:
        """Whether each value is in a row."""
        return (self.ids >= 0) & (self.ids < len(self.starts))

    def keep(self, x: Array, fill: ArrayLike = 0) -> Array:
        """`x` with `fill` outside the rows, so that a NaN there reaches no gradient."""
        return jnp.where(column(self.inside, x), x, jnp.asarray(fill, x.dtype))

    def spread(self, per_row: Array) -> Array:
        """Each row's entry, repeated for its values. Values outside the rows get any entry."""
        return take(per_row, self.ids)

    def combine(self, scatter: Callable[..., Array], x: Array, identity: ArrayLike) -> Array:
        """Reduce each row with one of `lax.scatter_add`, `_mul`, `_max` and `_min`."""
        return self._scatter(scatter, x, identity, self.ids, len(self.starts))

    def total(self, x: Array) -> Array:
        """The sum of each row. Floats are added as a tree, to stay accurate in long rows."""
        rows, longest = self, len(x)
        while longest > _TERMS_PER_SUM and not is_exact(x.dtype):
            x, rows = rows._partial_totals(x)
            longest = longest // _TERMS_PER_SUM + 2
        return rows.combine(lax.scatter_add, x, 0)

    def count(self, mask: Array) -> Array:
        """How often `mask` holds in each row."""
        return self.total(mask.astype(np.int32))

    def tiled(self, x: Array, width: int) -> tuple[Array, "Rows"]:
        """The rows cut into tiles of `width` values along a new axis 1, and the rows of tiles.

        A row's last value fills its tiles up. The tiles of an empty row hold any value.
        """
        tiles = self._pieces(width)
        # This may wrap around, but the sum does not.
        firsts = (
            tiles.spread(self.starts - tiles.starts * width) + positions(len(tiles.ids)) * width
        )
        lasts = tiles.spread(self.starts + self.lengths - 1)
        return take(x, jnp.minimum(firsts[:, None] + positions(width), lasts[:, None])), tiles

    def _pieces(self, width: int) -> "Rows":
        """Rows of pieces, with room to cut each of these rows at every multiple of `width`."""
        count = len(self.starts) + len(self.ids) // width
        firsts = positions(len(self.starts)) + self.starts // width
        lengths = jnp.diff(firsts, append=np.int32(count))
        return Rows(firsts, lengths, _interval_ids(firsts, count), has_holes=False)

    def _partial_totals(self, x: Array) -> tuple[Array, "Rows"]:
        """Cut the rows at every multiple of `_TERMS_PER_SUM`: each piece's sum, and their rows."""
        rows = self._pieces(_TERMS_PER_SUM)
        pieces = len(rows.ids)
        outside = jnp.where(self.ids < 0, -1, pieces)
        ids = jnp.where(self.inside, self.ids + positions(len(x)) // _TERMS_PER_SUM, outside)
        return self._scatter(lax.scatter_add, x, 0, ids, pieces), rows

    def _scatter(
        self, scatter: Callable[..., Array], x: Array, identity: ArrayLike, ids: Array, count: int
    ) -> Array:
        initial = jnp.full((count, *x.shape[1:]), identity, x.dtype)
        if not (initial.size and x.size):
            return initial
        axes = lax.ScatterDimensionNumbers(tuple(range(1, x.ndim)), (0,), (0,))
        in_order = not self.has_holes
        return scatter(initial, ids[:, None], x, axes, indices_are_sorted=in_order, mode="drop")


def positions(size: int) -> Array:
    return lax.iota(np.int32, size)


def column(vector: Array, like: Array) -> Array:
    """`vector` with trailing axes of size 1, to broadcast against `like`."""
    return lax.expand_dims(vector, range(vector.ndim, like.ndim))


def take(x: Array, indices: Array) -> Array:
    """`x[indices]`, with the indices clamped. An empty `x` gives zeros."""
    if not len(x):
        return jnp.zeros((*indices.shape, *x.shape[1:]), x.dtype)
    return jnp.take(x, indices, axis=0, mode="clip")


def _clamped(integers: ArrayLike, size: int) -> Array:
    return jnp.clip(saturating_cast(integers, np.int32), 0, size)


def _interval_ids(bounds: Array, size: int) -> Array:
    """For each position, the last of the sorted `bounds` that it has reached, or -1."""
    reached = jnp.zeros(size, np.int32).at[bounds].add(1, indices_are_sorted=True, mode="drop")
    return lax.cumsum(reached) - 1
