"""torch_xla's `while_loop` and `fori_loop`.

They match the loop's state to the parameters of its traced body by position. Any other parameter,
such as a scalar operand, shifts them all.
"""

import pkgutil
from collections.abc import Callable
from typing import Any

import torch

from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import targets
from torch_bridge._runtime.loops import Tensors, while_loop


def _example(x: torch.Tensor) -> torch.Tensor:
    start, stop = torch.tensor([0, 3]).to(x.device)
    if not is_on_xla(x):
        return x * 8
    return pkgutil.resolve_name("torch_xla.experimental.fori_loop.fori_loop")(
        start, stop, lambda v: v * 2, x
    )[1]


loops = Fix(
    "while_loop",
    "`while_loop` and `fori_loop` go wrong if they hold a scalar other than 0 or 1",
    guard=True,
    dtypes=(torch.float32,),
    example=_example,
)


@loops.wrap(targets.WHILE_LOOP)
def _while_loop(
    _stock: Kernel,
    cond_fn: Callable[..., torch.Tensor],
    body_fn: Callable[..., Tensors],
    carried_inputs: Tensors,
    additional_inputs: Tensors | None = None,
    **_options: Any,
) -> list[torch.Tensor]:
    others = additional_inputs or ()
    return while_loop(
        lambda *state: cond_fn(*state, *others),
        lambda *state: body_fn(*state, *others),
        carried_inputs,
    )
