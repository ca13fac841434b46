"""What the device cannot serve is refused in plain words, and the rest is left alone."""

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

pytestmark = pytest.mark.usefixtures("fixes")


class Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls, held):
        self = cls._make_wrapper_subclass(cls, held.shape, dtype=held.dtype, device=held.device)
        self.held = held
        return self

    @classmethod
    def __torch_dispatch__(cls, op, _types, args=(), kwargs=None):
        result = op(*tree_map_only(cls, lambda x: x.held, args), **kwargs or {})
        return tree_map_only(torch.Tensor, cls, result)


@pytest.fixture
def x(device):
    return torch.arange(8.0).reshape(2, 4).to(device)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.view(torch.int32),
        lambda x: x.view(torch.float32),
        lambda x: (x + 1).view(torch.int16),
        lambda x: x.t(),
        lambda x: x[0],
        lambda x: x[:, 1:],
        lambda x: x.permute(1, 0),
        lambda x: x.unbind(),
    ],
)
def test_a_view_that_a_wrapper_cannot_take(view, x):
    with pytest.raises(NotImplementedError, match="__torch_dispatch__"):
        view(Wrapper(x))


@pytest.mark.parametrize(
    "op",
    [
        lambda x: x.transpose(0, 1) * 2,
        lambda x: (x + 1).t()[1:],
        lambda x: torch.view_copy(x, torch.int32),
        lambda x: torch.t_copy(x),
        lambda x: torch.select_copy(x, 0, 1),
    ],
)
def test_what_a_wrapper_can_do(op, x):
    assert torch.equal(op(Wrapper(x)).held.cpu(), op(x.cpu()))


def test_the_address_of_what_a_wrapper_has_made(x):
    with pytest.raises(RuntimeError, match="no `data_ptr`"):
        (Wrapper(x) + 1).held.data_ptr()


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda x: x.to_sparse(), "has no sparse tensors"),
        (lambda x: x.cpu().to_sparse().to(x.device), "has no sparse tensors"),
        (lambda x: x.cpu().to_sparse() @ x.t(), "has no sparse tensors"),
        (
            lambda x: torch.zeros(2, layout=torch.sparse_coo, device=x.device),
            "has no sparse tensors",
        ),
        (lambda x: x.to_sparse_csr(), "compressed_tensor' from the 'xla"),
        (lambda x: x.numpy(), r"Use Tensor\.cpu"),
        (np.asarray, r"Use Tensor\.cpu"),
        (np.from_dlpack, "export to dlpack an XLA tensor"),
        (torch.from_dlpack, "xla for Dlpack"),
        (torch.to_dlpack, "Cannot pack tensors on xla"),
    ],
)
def test_what_stays_on_the_cpu(attempt, words, x):
    with pytest.raises((RuntimeError, TypeError, ValueError, BufferError), match=words):
        attempt(x)
