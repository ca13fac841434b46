"""Whole steps to time. Each returns when its result has been read back."""

from collections.abc import Callable

import torch
import torch_xla
from torch import nn

VOCABULARY = 1024
Step = Callable[[], object]


def transformer_training(width: int = 256, batch: int = 16, length: int = 128) -> Step:
    """An AdamW step of a two-layer transformer."""
    torch.manual_seed(0)
    device = torch_xla.device()
    layers = (nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True) for _ in "12")
    model = nn.Sequential(nn.Embedding(VOCABULARY, width), *layers, nn.Linear(width, VOCABULARY))
    optimizer = torch.optim.AdamW(model.to(device).parameters(), capturable=True)
    tokens, targets = (torch.randint(VOCABULARY, (batch, length)).to(device) for _ in "12")

    def step() -> float:
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()
        return loss.item()

    return step


def distilgpt2_forward() -> Step:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(torch_xla.device())
    tokens = torch.arange(128).reshape(1, -1).to(model.device)
    return torch.no_grad()(lambda: model(tokens).logits.cpu())


def masked_pooling() -> Step:
    """Masked max pooling, `logaddexp`, `nansum` and `scatter_reduce`."""
    torch.manual_seed(0)
    tensors = torch.randn(256, 64, 256), torch.rand(256, 64, 1) > 0.3, torch.randint(32, (256, 256))
    x, mask, groups = (tensor.to(torch_xla.device()) for tensor in tensors)

    def step() -> torch.Tensor:
        peaks = x.masked_fill(~mask, -torch.inf).amax(1)
        pooled = torch.logaddexp(peaks, x.masked_fill(~mask, torch.nan).nansum(1))
        return peaks[:32].scatter_reduce(0, groups, pooled, "mean", include_self=False).cpu()

    return step
