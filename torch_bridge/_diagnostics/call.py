"""One op with its arguments."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from torch_bridge._runtime.dispatcher import (
    OpOverload,
    name_of,
    parameters_of,
    tree_map_only,
)


class Call(NamedTuple):
    """A call of `op`. With a `cotangent`, it stands for the gradients of that call."""

    op: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    cotangent: torch.Tensor | None = None

    def operands(self) -> list[Any]:
        return spread((*self.args, *self.kwargs.values(), self.cotangent))

    def arguments(self) -> dict[str, Any]:
        """The arguments that were given, by name."""
        names = (parameter.name for parameter in parameters_of(self.op))
        return dict(zip(names, self.args, strict=False)) | self.kwargs

    def map_tensors(self, fn: Callable[[torch.Tensor], torch.Tensor]) -> "Call":
        return type(self)(self.op, *tree_map_only(torch.Tensor, fn, self[1:]))

    def to(self, device: torch.device) -> "Call":
        moved = self.map_tensors(lambda x: x.to(device))
        return Call(self.op, *tree_map_only(torch.device, lambda _: device, moved[1:]))

    def written(self) -> list[Any]:
        """The arguments that the op writes to."""
        names = [p.name for p in parameters_of(self.op) if p.alias_info and p.alias_info.is_write]
        if name_of(self.op) == "native_batch_norm":  # its schema leaves these out
            names = ["running_mean", "running_var"]
        return list(map(self.arguments().get, names))

    def results(self, returned: Any) -> list[Any]:
        """What the op returned, and then what it wrote to."""
        return spread([returned, *self.written()])

    def run(self) -> list[Any]:
        """The `results` of the call, which is left as it was."""
        if self.cotangent is None:
            call = self.map_tensors(torch.clone) if self.written() else self
            return call.results(call.op(*call.args, **call.kwargs))
        call = self.map_tensors(lambda x: x.detach().requires_grad_())
        inputs = [x for x in spread(call.args) if isinstance(x, torch.Tensor)]
        with torch.enable_grad():
            result = call.op(*call.args, **call.kwargs)
        return list(torch.autograd.grad(result, inputs, self.cotangent))


def spread(values: Iterable[Any]) -> list[Any]:
    """`values` with their lists and tuples opened."""
    return [x for v in values for x in (spread(v) if isinstance(v, list | tuple) else (v,))]
