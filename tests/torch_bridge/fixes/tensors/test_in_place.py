"""Having accepted one op in place does not let a bad one through."""

import pytest
import torch

pytestmark = pytest.mark.usefixtures("fixes")


@pytest.mark.parametrize(
    "bad",
    [
        lambda x: x.add_(torch.ones(2, 3, dtype=torch.int64).to(x.device)),
        lambda x: x.add_(x.float()),
        lambda x: x.add_(1.5),
    ],
)
@pytest.mark.parametrize("where", ["xla", "meta"])
def test_a_bad_call_after_good_ones(bad, where):
    x = torch.ones(3, dtype=torch.int64).to(where)
    assert x.add_(x).add_(x, alpha=2).mul_(2) is x
    for _ in range(2):
        with pytest.raises(RuntimeError):
            bad(x)
