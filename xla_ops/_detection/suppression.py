"""Non-maximum suppression, with a result of fixed shape."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from xla_ops._detection.boxes import multiplied
from xla_ops._jit import jitted
from xla_ops._ordering import sort
from xla_ops._promotion import is_complex, widen

# So many boxes are settled at a time, which bounds the overlaps that are held.
_BLOCK = 128


@jitted
def nms(boxes: ArrayLike, scores: ArrayLike, iou_threshold: float) -> Array:
    """The boxes that are left when each, from the best down, drops those that it overlaps.

    Equal scores keep their order, and NaN is the best. A box that holds NaN overlaps none.

    Args:
        boxes: `(count, 4)`. Each row is left, top, right and bottom.
        scores: `(count,)`.
        iou_threshold: A box is dropped if its intersection with a better one that is kept, divided
            by their union, is over this.

    Returns:
        `count` indices: those of the boxes that are kept, from the best down, and then -1s.

    >>> boxes = jnp.array([[0.0, 0.0, 4.0, 4.0], [0.0, 0.0, 4.0, 5.0], [6.0, 6.0, 8.0, 8.0]])
    >>> nms(boxes, jnp.array([0.5, 0.7, 0.9]), 0.5).tolist()
    [2, 1, -1]
    """
    boxes, scores = jnp.asarray(boxes), jnp.asarray(scores)
    if scores.ndim != 1 or boxes.shape != (len(scores), 4):
        raise ValueError(
            f"nms needs boxes (count, 4) and scores (count,), got {boxes.shape} and {scores.shape}"
        )
    if is_complex(boxes.dtype) or is_complex(scores.dtype):
        raise TypeError(f"nms takes real input, got {boxes.dtype} and {scores.dtype}")
    (boxes,), _ = widen(boxes, inexact=True)
    return survivors(boxes, scores, rounded_down(iou_threshold, boxes.dtype))


def rounded_down(threshold: float, dtype: DTypeLike) -> float:
    """The number of `dtype` that stands for `threshold`, with which the CPU compares in float64."""
    with np.errstate(over="ignore"):
        nearest = np.dtype(dtype).type(threshold)
    return float(np.nextafter(nearest, -np.inf) if float(nearest) > threshold else nearest)


def survivors(boxes: Array, scores: Array, threshold: ArrayLike) -> Array:
    """`nms`, for a threshold that has been rounded and may be traced."""
    order = sort(lax.stop_gradient(scores), descending=True).indices
    if not (count := len(order)):
        return order
    (boxes,), _ = widen(lax.stop_gradient(boxes), inexact=True)
    size = min(count, _BLOCK)
    left, top, right, bottom = jnp.pad(boxes[order], ((0, -count % size), (0, 0))).T
    area = multiplied(right - left, bottom - top)
    ranked = jnp.stack([left, top, right, bottom, area])
    is_better = lax.iota(np.int32, size)[:, None] > lax.iota(np.int32, size)

    def settle(number: Array, kept: Array) -> Array:
        block = lax.dynamic_slice_in_dim(ranked, number * size, size, 1)
        is_open = ~((_overlaps(block, ranked) > threshold) & (kept > 0)).any(1)
        is_dropped_by = (_overlaps(block, block) > threshold) & is_better

        # Each round settles at least one more box, and usually most of them.
        def revise(guesses: tuple[Array, Array]) -> tuple[Array, Array]:
            return guesses[1], is_open & ~(is_dropped_by & guesses[1]).any(1)

        _, is_kept = lax.while_loop(lambda g: (g[0] != g[1]).any(), revise, (~is_open, is_open))
        return lax.dynamic_update_slice_in_dim(kept, is_kept.astype(np.int32), number * size, 0)

    blocks = np.int32(len(area) // size)
    kept = lax.fori_loop(np.int32(0), blocks, settle, jnp.zeros(len(area), np.int32))[:count]
    return lax.sort((-kept, jnp.where(kept > 0, order, -1)), num_keys=1)[1]


def _overlaps(some: Array, others: Array) -> Array:
    """Intersection over union for each pair. The rows are left, top, right, bottom and area."""

    def common(axis: int) -> Array:
        start = jnp.maximum(some[axis, :, None], others[axis])
        length = jnp.minimum(some[axis + 2, :, None], others[axis + 2]) - start
        return jnp.where(length > 0, length, 0)

    shared = multiplied(common(0), common(1))
    return shared / (some[4, :, None] + others[4] - shared)
