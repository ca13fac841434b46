"""Packed sequences, and the GRU that torch_xla puts in place of torch's."""

from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

from torch_bridge._dispatch.blame import passing_on
from torch_bridge._dispatch.dtypes import FLOATS
from torch_bridge._dispatch.examples import with_gradient
from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime.dispatcher import OpOverload

aten = torch.ops.aten

packing = Fix(
    "pack_padded_sequence",
    "packs the wrong steps, and gives batch sizes that no RNN or backward pass can read",
    dtypes=FLOATS,
    example=with_gradient(lambda x: pack_padded_sequence(x[2:], [2, 2, 2, 1, 1, 1]).data),
)


# Both keys lie above the wrapping of results, which would hide the batch sizes from C++.
# Inference mode skips the first.
@packing.wrap(aten._pack_padded_sequence.default, key="AutogradXLA")
@packing.wrap(aten._pack_padded_sequence.default, key="Functionalize")
def _pack_padded_sequence(
    op: OpOverload, stock: Kernel, input: torch.Tensor, lengths: torch.Tensor, batch_first: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """The CPU packs the positions of the steps, and the device gathers them."""
    if not (is_on_xla(input) or is_on_xla(lengths)):
        return stock(input, lengths, batch_first)
    grid = input.shape[:2] if input.numel() else input.shape
    positions = torch.arange(grid.numel(), device="cpu").reshape(grid)
    chosen, batch_sizes = passing_on(op)(positions, lengths.cpu(), batch_first)
    return input.flatten(0, 1).index_select(0, chosen.to(input.device)), batch_sizes


def _torch_gru() -> type[nn.GRU]:
    return nn.modules.rnn.GRU  # torch_xla replaces only the name `nn.GRU`


def _gru_example(x: torch.Tensor) -> torch.Tensor:
    kind = nn.GRU if is_on_xla(x) else _torch_gru()
    layer = kind(2, 2, device="meta").to_empty(device=x.device)
    for parameter in layer.parameters():
        nn.init.constant_(parameter, 0.125)
    steps = PackedSequence(x[3].reshape(3, 2), torch.tensor([2, 1], device="cpu"))
    return layer(steps)[1].detach()


gru = Fix(
    "gru",
    "its `nn.GRU` refuses packed sequences, and ignores a `bidirectional` given by position",
    dtypes=(torch.float32,),
    example=_gru_example,
)


@gru.wrap("torch_xla.experimental.gru.GRU.forward")
def _gru_forward(stock: Kernel, self: nn.GRU, input: Any, hx: torch.Tensor | None = None) -> Any:
    needs_torch = isinstance(input, PackedSequence) or self.bidirectional
    return (_torch_gru().forward if needs_torch else stock)(self, input, hx)
