"""Write the whole graph of a transformer's training step, stock and fixed, for the TPU compiler.

python benchmarks/tpu_graphs.py graphs                                    # with torch_xla
python -m stablehlo check --modules graphs/*.mlirbc --max-seconds 120     # with libtpu
"""

import argparse
import contextlib
from pathlib import Path
from typing import Any

import torch
import torch_xla
from torch import nn
from torch_xla.core import xla_model
from torch_xla.debug import metrics

import torch_bridge
from torch_bridge._runtime import xla

BATCH, LENGTH, WIDTH, HEADS, LAYERS, VOCABULARY = 8, 128, 256, 4, 2, 8192


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, HEADS, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embed(tokens)
        mask = x.new_full((LENGTH, LENGTH), -torch.inf).triu(1)
        for block in self.blocks:
            x = block(x, mask)
        return self.head(x)


def training_step(dtype: torch.dtype) -> tuple[bytes, int]:
    """Forward, loss, backward, clipping and AdamW as one artifact, and its calls of our ops."""
    device = torch_xla.device()
    model = LanguageModel().to(dtype).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    tokens, targets = (torch.randint(VOCABULARY, (BATCH, LENGTH)).to(device) for _ in range(2))
    # As in any step but the first, the moments are inputs of the graph, not constants.
    for parameter in model.parameters():
        moments = {
            name: torch.zeros(parameter.shape, dtype=dtype).to(device)
            for name in ("exp_avg", "exp_avg_sq")
        }
        optimizer.state[parameter] = {"step": torch.tensor(1.0), **moments}
    metrics.clear_all()

    loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()

    if cuts := [name for name in metrics.counter_names() if name.lower().endswith("cachedcompile")]:
        raise RuntimeError(f"part of the step was executed, so the graph is not whole: {cuts}")
    state = [x for moments in optimizer.state.values() for x in moments.values() if x.is_xla]
    results: Any = [loss, *model.parameters(), *state]
    ours = torch_xla._XLAC._get_xla_tensors_text(results).count("xla_ops::")
    return xla_model.get_stablehlo_bytecode(results), ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="bfloat16")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)

    # Nothing is executed, so our ops can take their TPU form on any device.
    xla.platform = lambda: "tpu"
    for name in ("stock", "fixed"):
        with torch_bridge.enabled() if name == "fixed" else contextlib.nullcontext():
            artifact, ours = training_step(getattr(torch, options.dtype))
        path = options.folder / f"{name}_{options.dtype}.mlirbc"
        path.write_bytes(artifact)
        print(f"{path}: {len(artifact):,} bytes, {ours} calls of xla_ops")


if __name__ == "__main__":
    main()
