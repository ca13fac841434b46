"""A pretrained model in float16, whose layer norms overflow on stock torch_xla."""

import copy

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
