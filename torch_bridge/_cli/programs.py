"""Small whole programs for `doctor`, since fixes that are right alone must also work together."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import xla


class Program(NamedTuple):
    """Like a fix's example, it gets a tensor on the device that it is to use."""

    example: Callable[[torch.Tensor], Any]
    dtypes: tuple[torch.dtype, ...] = (torch.float32,)


def _seeded(make: Callable[[], Any]) -> Any:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return make()


def _losses(model: nn.Module, x: torch.Tensor, loss_of: Callable[[], torch.Tensor]) -> list[Any]:
    """Three steps of an optimizer that is made before the model moves."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    model.to(x.device)
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        (loss := loss_of()).backward()
        optimizer.step()
        losses.append(loss.detach())
        if is_on_xla(x):
            xla.torch_xla().sync()
    return losses


def _language_model(x: torch.Tensor) -> list[Any]:
    """Tied weights, a causal mask, checkpointing and ignored labels."""

    def make() -> nn.ModuleList:
        block = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True)
        return nn.ModuleList([nn.Embedding(12, 8), block, nn.Linear(8, 12)])

    embed, block, head = model = _seeded(make)
    head.weight = embed.weight
    tokens = torch.arange(12).view(2, 6).to(x.device)
    mask = x.new_full((6, 6), -torch.inf).triu(1)

    def loss() -> torch.Tensor:
        logits = head(checkpoint(block, embed(tokens), mask, use_reentrant=False))
        return F.cross_entropy(logits.flatten(0, 1), (tokens + 1).flatten(), ignore_index=12)

    return _losses(model, x, loss)


def _segmentation(x: torch.Tensor) -> list[Any]:
    """Convolution, batch norm, pooling, resizing and class weights."""

    def make() -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
        layers = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ELU(), nn.MaxPool2d(3, 2, 1)
        model = nn.Sequential(*layers, nn.Upsample((9, 9), mode="bilinear"))
        return model, torch.randn(2, 2, 9, 9), torch.randint(3, (2, 9, 9))

    model, *batch = _seeded(make)
    images, labels, weights = (t.to(x.device) for t in (*batch, torch.tensor([1.0, 2.0, 0.5])))
    return _losses(model, x, lambda: F.cross_entropy(model(images), labels, weights))


def _speech(x: torch.Tensor) -> list[Any]:
    """A spectrogram and the CTC loss."""
    model, sound = _seeded(lambda: (nn.Linear(5, 4), torch.randn(2, 40)))
    sound, labels = sound.to(x.device), torch.tensor([[1, 2, 2], [3, 1, 0]]).to(x.device)

    def loss() -> torch.Tensor:
        spectrogram = torch.stft(sound, 8, 4, window=x.new_ones(8), return_complex=True).abs()
        log_probs = model(spectrogram.permute(2, 0, 1)).log_softmax(-1)
        return F.ctc_loss(log_probs, labels, torch.tensor([11, 9]), torch.tensor([3, 2]))

    return _losses(model, x, loss)


PROGRAMS = {
    "language model": Program(_language_model),
    "segmentation": Program(_segmentation),
    "speech": Program(_speech),
}
