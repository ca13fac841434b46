"""Bad input is refused with its cause."""

import jax.numpy as jnp
import pytest

import xla_ops

X = jnp.ones((2, 3))
INDEX = jnp.zeros((2, 3), int)


@pytest.mark.parametrize(
    ("name", "args", "error", "cause"),
    [
        ("amax", (X[:0], 0), ValueError, "empty axis"),
        ("sum", (X, 2), ValueError, "out of bounds"),
        ("triu", (X[0],), ValueError, "at least 2 dimensions"),
        ("clamp", (X,), ValueError, "min, max or both"),
        ("topk", (X, 4), ValueError, "k from 0 to 3"),
        ("kthvalue", (X, 0), ValueError, "k from 1 to 3"),
        ("sort", (X * 1j,), TypeError, "real input"),
        ("isposinf", (X * 1j,), TypeError, "real input"),
        ("saturating_cast", (X * 1j, jnp.int8), TypeError, "real input"),
        ("nextafter", (INDEX, INDEX), TypeError, "takes floats"),
        ("searchsorted", (X, X[0]), ValueError, "leading axes"),
        ("layer_norm", (X, 2), ValueError, "ends in"),
        ("group_norm", (X, 2), ValueError, "into 2 groups"),
        ("batch_norm", (X, X[0]), ValueError, "both running_mean and running_var"),
        ("cdist", (X, X.T), ValueError, "equal width"),
        ("nll_loss", (X, X[:, 0]), TypeError, "class numbers"),
        ("max_pool", (X, [4]), ValueError, "does not fit"),
        ("max_pool", (X, 2), TypeError, "one entry for each pooled axis"),
        ("resize_nearest", (X, [0]), ValueError, "cannot resize"),
        ("scatter_reduce", (X, 0, X, X, "sum"), TypeError, "integer indices"),
        ("scatter_reduce", (X, 0, INDEX, X, "max"), ValueError, "reduce must be one of"),
        ("embedding_bag", (X, INDEX[0], INDEX[0], "min"), ValueError, "mode must be one of"),
    ],
)
def test_refuses(name, args, error, cause):
    with pytest.raises(error, match=cause):
        getattr(xla_ops, name)(*args)
