"""Changing `set_mat_mul_precision`, which torch_xla leaves out of a graph's hash."""

import contextlib
import itertools

import torch

from torch_bridge._dispatch.fix import Fix
from torch_bridge._graph.markers import settings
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


def _unusual_precision() -> str:
    return xla.matmul_precision().removeprefix("default")


def _marked_in_graphs() -> contextlib.ExitStack:
    undo = contextlib.ExitStack()
    settings.append(_unusual_precision)
    undo.callback(settings.remove, _unusual_precision)
    return undo


matmul_precision = Fix(
    "matmul_precision",
    "a change of `set_mat_mul_precision` does not reach a graph that has run before",
    dtypes=(torch.float32,),
    example=_example,
    needs=("graph_identity",),
    while_on=_marked_in_graphs,
)
