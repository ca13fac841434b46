"""`roi_align` and `nms` from JAX. The tests of their bindings set them beside torchvision's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xla_ops

RAMP = np.arange(48, dtype=np.float32).reshape(1, 1, 6, 8)
BOXES = np.float32([[0, 1, 1, 5, 3], [0, 2.5, 0, 6.5, 4]])


@pytest.mark.slow
@pytest.mark.parametrize("ratio", [-1, 2])
def test_a_ramp_gives_each_bins_centre_under_vmap_and_grad(ratio):
    def pool(x, boxes):
        return xla_ops.roi_align(x, boxes, (1, 2), sampling_ratio=ratio)

    x = RAMP.repeat(8, 1)
    each = jax.vmap(pool, (None, 0))(x, BOXES[:, None])
    np.testing.assert_allclose(each[:, 0, 7, 0], [[18, 20], [19.5, 21.5]])
    of_x, of_boxes = jax.grad(lambda *operands: pool(*operands).sum(), (0, 1))(x, BOXES)
    np.testing.assert_allclose((of_x * x).sum(), each.sum())
    assert not of_boxes.any()


def test_nms_of_a_batch():
    boxes = np.int32([[0, 0, 10, 1], [0, 0, 3, 1], [20, 0, 21, 1]])
    scores = np.float32([[3, 2, 2], [0, 1, np.nan]])
    # Their overlap is the float32 nearest to 0.3, which is over it.
    kept = jax.vmap(lambda scores: xla_ops.nms(boxes, scores, 0.3))(scores)
    assert kept.tolist() == [[0, 2, -1], [2, 1, -1]]


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: xla_ops.roi_align(RAMP, BOXES[:, 1:], 2), ValueError, r"boxes \(count, 5\)"),
        (lambda: xla_ops.roi_align(RAMP, BOXES, (2, 2, 2)), ValueError, "one or two sizes"),
        (lambda: xla_ops.roi_align(RAMP, BOXES, 2.0), ValueError, "one or two sizes"),
        (lambda: xla_ops.roi_align(RAMP * 1j, BOXES, 2), TypeError, "real input"),
        (lambda: xla_ops.nms(BOXES, jnp.ones(2), 0.5), ValueError, r"boxes \(count, 4\)"),
    ],
)
def test_refuses(call, error, cause):
    with pytest.raises(error, match=cause):
        call()
