import contextlib
import linecache
import warnings

import pytest
import torch

from torch_bridge._dispatch.kernels import ruled
from torch_bridge._dispatch.stacks import Height


@pytest.fixture
def plant():
    """`plant(op, spoil)` passes the result of `op` on XLA through `spoil`, until the test ends."""
    with contextlib.ExitStack() as undo:

        def plant(op, spoil):
            stock = torch.library.get_kernel(op, "XLA").call_boxed
            library = torch.library.Library("aten", "IMPL")
            undo.callback(library._destroy)

            def kernel(keys, *args, **kwargs):
                return spoil(stock(keys, *args, **kwargs))

            with warnings.catch_warnings(action="ignore"):
                library.impl(op, kernel, "XLA", with_keyset=True, allow_override=True)

        yield plant


@pytest.fixture
def spoiled():
    """`plant` for the span of a block, and above any fix of the op."""

    def spoiled(op, spoil):
        return ruled([op], "XLA", lambda _, stock, *args: spoil(stock(*args)), Height.ABOVE_FIXES)

    return spoiled


@pytest.fixture
def line_of():
    """The code that a site's `source` points to."""

    def line_of(site):
        path, _, number = site.source.rpartition(":")
        return linecache.getline(path, int(number)).strip()

    return line_of


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
