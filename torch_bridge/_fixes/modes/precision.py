"""Changing `set_mat_mul_precision`, which torch_xla leaves out of a graph's hash."""

import itertools
from typing import Any

import torch

from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._graph.markers import marker
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import xla

_unseen_widths = itertools.count(101)


def _example(x: torch.Tensor) -> bool:
    """Whether a graph that ran at one precision is compiled again for another."""
    if not is_on_xla(x):
        return True
    row = torch.ones(1, next(_unseen_widths)).to(x.device)
    xla.torch_xla().sync()
    for precision in ("default", "highest"):
        with xla.matmul_precision_set_to(precision):
            before, product = xla.compile_count(), row.T @ row
            xla.torch_xla().sync()
    del product
    return xla.compile_count() > before


matmul_precision = Fix(
    "matmul_precision",
    "a change of `set_mat_mul_precision` does not reach a graph that has run before",
    dtypes=(torch.float32,),
    example=_example,
)


@matmul_precision.wrap("torch_xla._XLAC._xla_step_marker")
def _sync(stock: Kernel, *args: Any, **kwargs: Any) -> None:
    precision = xla.matmul_precision()
    is_marked = precision != "default" and xla.is_started()
    alive = marker(f"precision_{precision}", xla.device()) if is_marked else None
    stock(*args, **kwargs)
    del alive  # it had to be alive to be computed
