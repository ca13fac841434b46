"""A pretrained model: in float16, where stock's layer norms overflow, and tuned with LoRA."""

import copy
import json

import pytest
import torch

import torch_bridge

pytestmark = pytest.mark.slow
NAME = "distilbert/distilgpt2"


def share_a_best_token(logits, others):
    """At every position. Whether two logits round to a tie depends on the processor."""
    best, other_best = (x == x.amax(-1, keepdim=True) for x in (logits, others))
    return (best & other_best).any(-1).all()


def test_float16_gives_the_cpus_logits_tokens_and_loss(device):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float16).eval()
    text = "The capital of France is Paris, and the capital of Germany is Berlin."
    tokens = AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids
    on_device = copy.deepcopy(model).to(device)

    @torch.no_grad()
    def run(model):
        output = model(tokens.to(model.device), labels=tokens.to(model.device))
        return output.logits.cpu(), output.loss.cpu()

    want_logits, want_loss = run(model)
    assert not share_a_best_token(run(on_device)[0], want_logits)
    with torch_bridge.enabled():
        logits, loss = run(on_device)
    print(f"logits within {(logits - want_logits).abs().max()}; loss {loss}, CPU {want_loss}")
    # The logits lie around -100, where float16 steps by 0.0625.
    torch.testing.assert_close(logits, want_logits, rtol=4e-3, atol=0.125)
    assert share_a_best_token(logits, want_logits)
    torch.testing.assert_close(loss, want_loss, rtol=4e-3, atol=0)


FINE_TUNING = """
    import json, torch, torch_bridge
    from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

    torch_bridge.enable()
    tokenizer = AutoTokenizer.from_pretrained({name!r})
    tokens = tokenizer({text!r}, return_tensors="pt").input_ids

    def train(**options):
        torch.manual_seed(0)
        adapter = LoraConfig(task_type="CAUSAL_LM", lora_alpha=32, lora_dropout=0.1)
        model = get_peft_model(AutoModelForCausalLM.from_pretrained({name!r}), adapter)
        arguments = TrainingArguments(
            "out", bf16=True, learning_rate=5e-3, max_steps=20, save_steps=15, logging_steps=1
        )
        rows = [{{"input_ids": tokens[0], "labels": tokens[0]}}] * 2
        trainer = Trainer(model, arguments, train_dataset=rows)
        trainer.train(**options)
        return trainer, [row["loss"] for row in trainer.state.log_history if "loss" in row]

    def continued(model):
        prompt = tokens[:, :-3].to(model.device)
        return tokenizer.decode(model.eval().generate(input_ids=prompt, max_new_tokens=3)[0])

    _, unbroken = train()
    trainer, resumed = train(resume_from_checkpoint="out/checkpoint-15")
    trainer.save_model("tuned")
    loaded = AutoPeftModelForCausalLM.from_pretrained("tuned")
    with loaded.disable_adapter():
        untuned = continued(loaded)
    weights = sorted({{f"{{w.device.type}} {{w.dtype}}" for w in trainer.model.parameters()}})
    texts = [continued(loaded), continued(loaded.to(trainer.model.device))]
    print(json.dumps([weights, unbroken, resumed, untuned, texts]))
"""


def test_lora_with_trainer_saves_resumes_and_generates(run_python):
    pytest.importorskip("peft")
    text = "The capital of France is a purple teapot"
    printed = run_python(FINE_TUNING.format(name=NAME, text=text)).stdout.splitlines()[-1]
    weights, unbroken, resumed, untuned, on_cpu_and_device = json.loads(printed)
    print(f"losses {unbroken}; before tuning: {untuned}")
    assert weights == ["xla torch.float32"]
    assert len(unbroken) == 20
    assert unbroken[-1] < unbroken[0] / 3
    assert resumed == unbroken
    assert untuned != text
    assert on_cpu_and_device == [text, text]
