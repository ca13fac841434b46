"""Tiny language models, their data, and a way to train them on either device."""

import contextlib
import os
import sys
import tempfile
from unittest import mock

import tokenizers
import torch
import transformers

from torch_bridge._runtime.hugging_face import reset_accelerate

from ._pieces import integers, sync

WORDS = ["<pad>", "<eos>", "<unk>", *(f"w{i}" for i in range(61))]
# The weights are large enough to choose tokens.
SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "initializer_range": 0.2,
}

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def is_xla(device):
    return torch.device(device).type == "xla"


def decoder(kind="llama", **changes):
    options = SIZES | {"num_key_value_heads": 2, "head_dim": 8}
    options |= {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 1}
    config = transformers.AutoConfig.for_model(kind, **options | changes)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config)


def mixture_of_experts():
    return decoder("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)


def encoder(kind=transformers.AutoModel, dropout=0.0):
    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    torch.manual_seed(0)
    return kind.from_config(transformers.BertConfig(**SIZES, **rates))


def tokenizer():
    words = tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, unk_token="<unk>")
    inner = tokenizers.Tokenizer(words)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>"
    )


def published(model, folder):
    """The name by which `from_pretrained` finds `model` and a tokenizer."""
    for part in model, tokenizer():
        part.save_pretrained(f"{folder}/pretrained")
    return f"{folder}/pretrained"


def tokens(device, rows=2, length=8, seed=0):
    return (integers("cpu", len(WORDS) - 3, rows, length, seed=seed) + 3).to(device)


def examples(rows=12):
    return [{"input_ids": row, "labels": row} for row in tokens("cpu", rows)]


def texts(rows, length, seed=0):
    return [" ".join(WORDS[i] for i in row) for row in tokens("cpu", rows, length, seed).tolist()]


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=tokens(model.device)).logits.cpu()


def losses_of_steps(model, steps):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4)
    losses = []
    for step in range(steps):
        ids = tokens(model.device, seed=step)
        loss = model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        sync(model.device)
        losses.append(loss.item())
    return torch.tensor(losses)


@contextlib.contextmanager
def training_on(device):
    """Gives a folder. transformers and accelerate take XLA if they find it, even with `use_cpu`."""
    _ = transformers.Trainer, transformers.Seq2SeqTrainer  # imported now, to be patched below
    with contextlib.ExitStack() as undo:
        for name, module in [] if is_xla(device) else list(sys.modules.items()):
            asks = name.startswith(("transformers.train", "accelerate"))
            if asks and "is_torch_xla_available" in vars(module):
                undo.enter_context(mock.patch.object(module, "is_torch_xla_available", _never))
        undo.enter_context(mock.patch.dict(os.environ))  # where transformers 4 keeps its options
        reset_accelerate()
        undo.callback(reset_accelerate)
        yield undo.enter_context(tempfile.TemporaryDirectory())


def _never(*_args, **_kwargs):
    return False


def arguments(kind, device, folder, **changes):
    options = {"max_steps": 3, "per_device_train_batch_size": 2, "use_cpu": not is_xla(device)}
    options |= {"learning_rate": 1e-2, "adam_epsilon": 1e-4}
    options |= {"logging_steps": 1, "report_to": [], "disable_tqdm": True}
    return kind(folder, **options | changes)


def quiet(trainer):
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def logged(trainer, key):
    values = [float(row[key]) for row in trainer.state.log_history if key in row]
    assert values, f"{key} was never logged"
    return torch.tensor(values)


def fit(trainer, device, key="loss", **options):
    quiet(trainer).train(**options)
    assert is_xla(trainer.model.device) == is_xla(device), trainer.model.device
    return logged(trainer, key)


def change_on_resuming(make_trainer, device, checkpoint, key="loss"):
    """Each device has its own dropout, so a resumed run is set beside an unbroken one there."""
    unbroken = fit(make_trainer(), device, key)
    assert (unbroken > 0).all(), unbroken
    return fit(make_trainer(), device, key, resume_from_checkpoint=checkpoint) - unbroken
