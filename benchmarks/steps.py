"""Whole steps to time. Each returns when its result has been read back."""

from collections.abc import Callable

import torch
import torch_xla
from torch import nn

VOCABULARY = 1024
Step = Callable[[], object]


def transformer(width: int) -> nn.Module:
    """Two layers, on the device."""
    torch.manual_seed(0)
    layers = (nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True) for _ in "12")
    model = nn.Sequential(nn.Embedding(VOCABULARY, width), *layers, nn.Linear(width, VOCABULARY))
    return model.to(torch_xla.device())


def transformer_training(width: int = 256, batch: int = 16, length: int = 128) -> Step:
    """An AdamW step of a two-layer transformer."""
    model, device = transformer(width), torch_xla.device()
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
    tokens, targets = (torch.randint(VOCABULARY, (batch, length)).to(device) for _ in "12")

    def step() -> float:
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()
        return loss.item()

    return step


def whole_step(
    model: nn.Module,
    loss_of: Callable[[], torch.Tensor],
    kind: Callable[..., torch.optim.Optimizer],
    scaled: bool,
    *,
    compiled: bool,
) -> Step:
    """Both passes, clipping and the optimizer, and then a new learning rate."""
    optimizer = kind(model.parameters(), lr=1e-4)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    scaler = torch.amp.GradScaler("xla", init_scale=2.0**8, enabled=scaled)

    def train() -> torch.Tensor:
        loss = loss_of()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss

    run = torch.compile(train) if compiled else train

    def step() -> float:
        loss = run()
        schedule.step()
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
