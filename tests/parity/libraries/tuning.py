"""Fine-tuning a pretrained model with PEFT, TRL and sentence-transformers."""

import tempfile

import datasets
import peft
import torch
import trl
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import (
    CachedMultipleNegativesRankingLoss,
    MultipleNegativesRankingLoss,
)

from ._language import (
    arguments,
    change_on_resuming,
    decoder,
    encoder,
    fit,
    logged,
    logits,
    losses_of_steps,
    published,
    texts,
    training_on,
)

datasets.disable_progress_bars()


def _lora(**options):
    return peft.LoraConfig(
        task_type="CAUSAL_LM", r=4, target_modules=["q_proj", "v_proj"], **options
    )


def lora_train_and_merge(device):
    model = peft.get_peft_model(decoder(), _lora()).to(device)
    losses = losses_of_steps(model, 3)
    with model.disable_adapter():
        without = logits(model)
    return losses, without, logits(model.merge_and_unload(safe_merge=True))


def _trained_and_saved(device, config):
    model = peft.get_peft_model(decoder(), config).to(device)
    losses = losses_of_steps(model, 1)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return losses, logits(peft.PeftModel.from_pretrained(decoder().to(device), folder))


def lora_save_pretrained(device):
    return _trained_and_saved(device, _lora(init_lora_weights=False, modules_to_save=["lm_head"]))


def peft_dora(device):
    return _trained_and_saved(device, _lora(use_dora=True))


def peft_prefix_tuning(device):
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return _trained_and_saved(device, config)


def pissa_added_on_device(device):
    model = peft.get_peft_model(decoder().to(device), _lora(init_lora_weights="pissa"))
    return losses_of_steps(model, 2)


def _table(*columns, length=4):
    rows = {name: [f" {text}" for text in texts(8, length, i)] for i, name in enumerate(columns)}
    return datasets.Dataset.from_dict(rows)


def _in_bfloat16(trainer, device, *keys):
    """TRL trains under autocast by default, so its figures have 16 bits."""
    fit(trainer, device)
    return [logged(trainer, key).bfloat16() for key in ("loss", "grad_norm", *keys)]


def sft_default(device):
    with training_on(device) as folder:
        name, options = published(decoder(), folder), arguments(trl.SFTConfig, device, folder)
        trainer = trl.SFTTrainer(name, options, train_dataset=_table("text", length=7))
        return _in_bfloat16(trainer, device, "mean_token_accuracy", "entropy")


def sft_lora_resume(device):
    def make():
        torch.manual_seed(0)
        options = arguments(trl.SFTConfig, device, folder, save_steps=1)
        data, adapter = _table("text", length=7), _lora(lora_dropout=0.3)
        return trl.SFTTrainer(name, options, train_dataset=data, peft_config=adapter)

    with training_on(device) as folder:
        name = published(decoder(attention_dropout=0.3), folder)
        return change_on_resuming(make, device, f"{folder}/checkpoint-1")


def dpo_default(device):
    def make():
        options = arguments(trl.DPOConfig, device, folder, save_steps=2)
        return trl.DPOTrainer(
            name, args=options, train_dataset=_table("prompt", "chosen", "rejected")
        )

    with training_on(device) as folder:
        name = published(decoder(), folder)
        figures = _in_bfloat16(make(), device, "rewards/margins")
        resumed = fit(make(), device, resume_from_checkpoint=f"{folder}/checkpoint-2")
        return *figures, resumed.bfloat16() - figures[0]


def grpo_resume(device):
    def length(completions, **_):
        return [float(len(completion)) for completion in completions]

    def make():
        sizes = {"per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 3}
        options = arguments(trl.GRPOConfig, device, folder, max_steps=2, save_steps=1, **sizes)
        return trl.GRPOTrainer(name, length, options, train_dataset=_table("prompt"))

    with training_on(device) as folder:
        name = published(decoder(attention_dropout=0.3), folder)
        return change_on_resuming(make, device, f"{folder}/checkpoint-1", key="grad_norm")


def _sentence_trainer(device, folder, name, loss):
    sizes = {"per_device_train_batch_size": 4, "max_steps": 2, "save_steps": 1}
    options = arguments(SentenceTransformerTrainingArguments, device, folder, **sizes)
    model = SentenceTransformer(name, device=str(device))
    return SentenceTransformerTrainer(
        model, options, _table("anchor", "positive"), loss=loss(model)
    )


def sentence_trainer_cached_loss(device):
    def loss(model):
        return CachedMultipleNegativesRankingLoss(model, mini_batch_size=2)

    with training_on(device) as folder:
        losses = fit(_sentence_trainer(device, folder, published(encoder(), folder), loss), device)
        saved = SentenceTransformer(f"{folder}/checkpoint-2", device=str(device))
        embeddings = saved.encode(texts(3, 4), convert_to_tensor=True)
        return losses, saved.similarity(embeddings, embeddings)


def sentence_trainer_resume(device):
    def make():
        return _sentence_trainer(device, folder, name, MultipleNegativesRankingLoss)

    with training_on(device) as folder:
        name = published(encoder(dropout=0.3), folder)
        return change_on_resuming(make, device, f"{folder}/checkpoint-1")
