"""Training and serving with transformers and accelerate."""

import copy
import io
import tempfile

import accelerate
import numpy as np
import safetensors.torch
import torch
import transformers
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from ._language import (
    arguments,
    change_on_resuming,
    decoder,
    encoder,
    examples,
    fit,
    is_xla,
    logged,
    logits,
    losses_of_steps,
    mixture_of_experts,
    published,
    quiet,
    texts,
    tokenizer,
    tokens,
    training_on,
)
from ._pieces import built, noise, sync, synced


def _tied():
    return decoder(tie_word_embeddings=True)


def _is_tied(model):
    return model.lm_head.weight is model.model.embed_tokens.weight


def _pretrained(**options):
    with tempfile.TemporaryDirectory() as folder:
        return AutoModelForCausalLM.from_pretrained(published(_tied(), folder), **options)


def safetensors_save(device):
    with tempfile.TemporaryDirectory() as folder:
        safetensors.torch.save_file(
            {"a": tokens(device), "b": tokens(device, seed=1)}, f"{folder}/x"
        )
        return safetensors.torch.load_file(f"{folder}/x")["b"]


def save_pretrained_tied(device):
    with tempfile.TemporaryDirectory() as folder:
        _tied().to(device).save_pretrained(folder)
        weights = safetensors.torch.load_file(f"{folder}/model.safetensors")
        return logits(AutoModelForCausalLM.from_pretrained(folder)), len(weights)


def from_pretrained_device_map(device):
    model = _pretrained(device_map=device)
    return losses_of_steps(model, 2), is_xla(model.device) == is_xla(device), _is_tied(model)


def pretrained_then_train_mode(device):
    return losses_of_steps(_pretrained().to(device).train(), 1)


def keep_best_weights(device):
    model = decoder().to(device)
    best = copy.deepcopy(model.state_dict())
    torch.save(best, io.BytesIO())
    losses_of_steps(model, 1)
    model.load_state_dict(best)
    return logits(model)


def moe_compiled_inference(device):
    model = mixture_of_experts().to(device).eval()
    compiled = torch.compile(model, backend="openxla") if is_xla(device) else model
    with torch.no_grad():
        return compiled(input_ids=tokens(device), use_cache=False).logits


def _trainer(device, folder, model, **changes):
    options = arguments(TrainingArguments, device, folder, **changes)
    return Trainer(model, options, train_dataset=examples(), eval_dataset=examples(4))


def trainer_default(device):
    with training_on(device) as folder:
        losses = fit(_trainer(device, folder, _pretrained()), device)
        saved = AutoModelForCausalLM.from_pretrained(f"{folder}/checkpoint-3")
        return losses, logits(saved), _is_tied(saved)


def trainer_bf16(device):
    with training_on(device) as folder:
        model, seen = _tied(), set()
        model.lm_head.register_forward_hook(lambda _, __, output: seen.add(output.dtype))
        losses = fit(_trainer(device, folder, model, bf16=True), device)
        return losses.bfloat16(), seen == {torch.bfloat16}, model.dtype == torch.float32


def trainer_moe_bf16(device):
    with training_on(device) as folder:
        trainer = _trainer(device, folder, mixture_of_experts(), bf16=True, max_steps=1)
        return fit(trainer, device).bfloat16()


def trainer_torch_compile(device):
    with training_on(device) as folder:
        return fit(_trainer(device, folder, _tied(), torch_compile=is_xla(device)), device)


def trainer_resume(device):
    """With dropout, from the middle of an epoch into the next, and a collator that draws too."""

    def collate(rows):
        ids = torch.stack([row["input_ids"] for row in rows])
        return {"input_ids": ids.where(torch.rand(ids.shape) < 0.8, 2), "labels": ids}

    def make(**options):
        settings = arguments(TrainingArguments, device, folder, max_steps=8, save_steps=2)
        return Trainer(
            decoder(attention_dropout=0.3), settings, train_dataset=examples(), **options
        )

    with training_on(device) as folder:
        return (
            change_on_resuming(make, device, f"{folder}/checkpoint-2"),
            change_on_resuming(
                lambda: make(data_collator=collate), device, f"{folder}/checkpoint-6"
            ),
        )


def trainer_accumulates_and_keeps_the_best(device):
    options = {"gradient_accumulation_steps": 4, "gradient_checkpointing": True}
    options |= {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    # The highest loss counts as the best, so that an early checkpoint has to be loaded.
    options |= {"load_best_model_at_end": True, "greater_is_better": True}
    with training_on(device) as folder:
        trainer = _trainer(device, folder, _tied(), **options)
        return fit(trainer, device), logged(trainer, "eval_loss"), logits(trainer.model)


def trainer_predict(device):
    """More batches than torch_xla's loader reads ahead, and a short one last."""
    rows = [{"input_ids": row, "labels": row[0] % 2} for row in tokens("cpu", 81)]
    with training_on(device) as folder:
        model = encoder(transformers.AutoModelForSequenceClassification)
        sizes = {"per_device_eval_batch_size": 2, "eval_accumulation_steps": 4}
        options = arguments(TrainingArguments, device, folder, **sizes)
        predictions, labels, metrics = quiet(Trainer(model, options)).predict(rows)
        return torch.tensor(predictions), torch.tensor(labels), torch.tensor(metrics["test_loss"])


def trainer_seq2seq(device):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
    config = transformers.T5Config(
        vocab_size=64, dropout_rate=0.0, decoder_start_token_id=0, **sizes
    )
    with training_on(device) as folder:
        kind = transformers.Seq2SeqTrainingArguments
        options = arguments(kind, device, folder, max_steps=1, predict_with_generate=True)
        model = built(lambda: transformers.T5ForConditionalGeneration(config), "cpu")
        trainer = transformers.Seq2SeqTrainer(model, options, train_dataset=examples())
        losses = fit(trainer, device)
        return losses, torch.tensor(trainer.predict(examples(2), max_new_tokens=2).predictions)


def _accelerated(device, rows):
    accelerator = accelerate.Accelerator(cpu=not is_xla(device), gradient_accumulation_steps=2)
    model = _tied()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(examples(rows), 2))

    def epoch():
        losses = []
        for batch in loader:
            with accelerator.accumulate(model):
                losses.append(model(**batch).loss)
                accelerator.backward(losses[-1])
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
        return torch.stack(losses).detach().cpu()

    return accelerator, model, epoch


def accelerator_loop(device):
    """The last of the five batches is a step of its own."""
    with training_on(device):
        _, model, epoch = _accelerated(device, rows=10)
        return epoch(), logits(model)


def accelerator_save_state(device):
    with training_on(device) as folder:
        accelerator, _, epoch = _accelerated(device, rows=8)
        epoch()
        accelerator.save_state(folder)
        unbroken = epoch()
        accelerator.load_state(folder)
        return unbroken, epoch(), len(safetensors.torch.load_file(f"{folder}/model.safetensors"))


def pipeline_classification(device):
    model = encoder(transformers.AutoModelForSequenceClassification).eval()
    classify = transformers.pipeline(
        "text-classification", model, tokenizer=tokenizer(), device=device
    )
    scores = [answer["score"] for answer in classify(texts(4, 5), batch_size=2)]
    return torch.tensor(scores), is_xla(model.device) == is_xla(device)


def _generated(device, **options):
    ids, mask = tokens("cpu", 2, 5), torch.ones(2, 5, dtype=torch.long)
    ids[0, :2] = mask[0, :2] = 0
    model = decoder().to(device).eval()
    return model.generate(ids.to(device), attention_mask=mask.to(device), **options)


def generate_beam(device):
    options = {"num_return_sequences": 2, "output_scores": True, "return_dict_in_generate": True}
    found = _generated(device, max_new_tokens=4, num_beams=3, **options)
    return found.sequences, found.sequences_scores, found.beam_indices


def generate_static_cache(device):
    return _generated(device, max_new_tokens=6, cache_implementation="static")


def wav2vec2_ctc(device):
    dropouts = ["hidden", "activation", "attention", "feat_proj", "final"]
    config = transformers.Wav2Vec2Config(
        vocab_size=64,
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=4,
        intermediate_size=32,
        conv_dim=(8, 8),
        conv_stride=(4, 2),
        conv_kernel=(8, 3),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        mask_time_length=2,
        mask_time_prob=0.2,
        layerdrop=0.0,
        **{f"{name}_dropout": 0.0 for name in dropouts},
    )
    model = built(lambda: transformers.Wav2Vec2ForCTC(config), device).train()
    mask, labels = torch.ones(2, 200, dtype=torch.long), tokens("cpu", 2, 4)
    mask[0, 150:], labels[0, 3] = 0, -100
    np.random.seed(0)  # which chooses the frames to mask
    loss = model(noise(device, 2, 200), mask.to(device), labels=labels.to(device)).loss
    loss.backward()
    return synced(device, loss, model.lm_head.weight.grad, model.wav2vec2.masked_spec_embed.grad)


def whisper_train_and_transcribe(device):
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 32}
    config = transformers.WhisperConfig(
        vocab_size=64,
        num_mel_bins=8,
        d_model=32,
        max_source_positions=10,
        max_target_positions=16,
        init_std=0.2,
        begin_suppress_tokens=[1],
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=1,
        decoder_start_token_id=2,
        **{f"{part}_{k}": v for part in ("encoder", "decoder") for k, v in sizes.items()},
    )
    model = built(lambda: transformers.WhisperForConditionalGeneration(config), device)
    sound = noise(device, 2, 8, 20)
    loss = model(sound, labels=tokens(device, 2, 4)).loss
    loss.backward()
    sync(device)
    return loss, model.proj_out.weight.grad, model.eval().generate(sound, max_new_tokens=2)
