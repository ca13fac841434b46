"""Special functions where JAX's own differ from the CPU's, and beside a pole."""

import functools

import jax
import numpy as np
import pytest
import torch

from xla_ops.internal import special


@pytest.mark.parametrize(
    ("name", "order", "points"),
    [
        ("digamma", (), [0.0, -0.0]),
        ("entr", (), [0.0]),
        ("erfcx", (), [9.2]),
        ("log_ndtr", (), [4.975]),
        ("polygamma", (1,), [-10.25]),
        ("polygamma", (2,), [-10.25, -1e-4, -7.5e-8, -1e-12]),
        ("polygamma", (3,), [-1e-4, -1e-9]),
    ],
)
def test_values_and_signs(name, order, points):
    x = np.float32(points)
    got = jax.jit(functools.partial(getattr(special, name), *order))(x)
    expected = getattr(torch.special, name)(*order, torch.from_numpy(x)).numpy()
    np.testing.assert_allclose(got, expected, rtol=1e-5)
    np.testing.assert_array_equal(np.signbit(got), np.signbit(expected))
