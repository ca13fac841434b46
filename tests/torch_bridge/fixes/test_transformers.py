"""Whole programs that use transformers, beside the same on the CPU."""

import json
import textwrap

import pytest
import torch
import torch_xla

from torch_bridge._runtime.hugging_face import reset_accelerate

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fixes")]
NAME = "distilbert/distilgpt2"
TEXT = "The capital of France is Paris, and the capital of Germany is Berlin."


def test_fine_tuning_saving_and_generating(device, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids
    no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)

    def run(where):
        model, batch = AutoModelForCausalLM.from_pretrained(NAME, **no_dropout), tokens.to(where)
        model.to(where).train().gradient_checkpointing_enable()
        optimizer, losses = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True), []
        for _ in range(10):
            loss = model(batch, labels=batch, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            torch_xla.sync()
            losses.append(loss.item())
        model.save_pretrained(tmp_path)
        loaded = AutoModelForCausalLM.from_pretrained(tmp_path).to(where)
        with torch.inference_mode():
            losses.append(loaded(batch, labels=batch).loss.item())
            return losses, loaded.generate(batch[:, :4], max_new_tokens=3, do_sample=False).tolist()

    (want_losses, want_tokens), (losses, generated) = run("cpu"), run(device)
    print(f"losses {losses}, CPU {want_losses}")
    assert want_losses[-1] < want_losses[0] / 2
    assert losses == pytest.approx(want_losses, rel=1e-3)
    assert generated == want_tokens


TRAINER = """
    import json, sys, torch, transformers
    if sys.argv[1] == "xla":
        import torch_bridge
        torch_bridge.enable()

    torch.manual_seed(0)
    config = transformers.MistralConfig(
        vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=1,
        num_attention_heads=2, num_key_value_heads=1, sliding_window=4,
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (8, 6))]
    model = transformers.MistralForCausalLM(config)
    trainer = transformers.Trainer(model, transformers.TrainingArguments(), train_dataset=rows)
    loss = trainer.train().training_loss
    print(json.dumps([model.device.type, loss, model.lm_head.weight.flatten().tolist()]))
"""


def test_trainer_with_its_default_arguments(run_python, tmp_path):
    (tmp_path / "train.py").write_text(textwrap.dedent(TRAINER))

    def run(where):
        done = run_python(["train.py", where], USE_TORCH_XLA=str(int(where == "xla")))
        used, *results = json.loads(done.stdout.splitlines()[-1])
        assert used == where
        return results

    (want_loss, want_weights), (loss, weights) = run("cpu"), run("xla")
    assert loss == pytest.approx(want_loss, rel=1e-5)
    assert weights == pytest.approx(want_weights, abs=2e-6)  # a step moves each by 5e-5


def test_a_trainer_that_saves_in_its_own_way(device, tmp_path):
    import transformers

    class OwnTrainer(transformers.Trainer):
        def _save(self, output_dir=None, state_dict=None):
            torch.save(self.model.state_dict(), f"{output_dir}/own.pt")

    model = torch.nn.Linear(2, 2)
    try:
        OwnTrainer(model, transformers.TrainingArguments(tmp_path, report_to=[])).save_model()
    finally:
        reset_accelerate()
    assert [path.name for path in tmp_path.iterdir()] == ["own.pt"]
    assert torch.load(tmp_path / "own.pt")["weight"].tolist() == model.weight.tolist()
    assert model.weight.device == device
