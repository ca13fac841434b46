import pytest
import torch

from torch_bridge import compare

pytestmark = pytest.mark.slow
NAME = "distilbert/distilgpt2"


def compare_gpt2(dtype):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    inputs = tokenizer("The quick brown fox jumps over the lazy dog", return_tensors="pt")
    return compare(model, **inputs)


def test_stock_float16_is_traced_to_the_layer_norm():
    first, *_, last = compare_gpt2(torch.float16).differences
    assert (last.kind, last.module) == ("tie", "lm_head")
    assert (first.op, first.module) == ("aten.native_layer_norm.default", "transformer.h.2.ln_1")
    assert first.fix == "layer_norm"
    assert "modeling_gpt2.py" in first.source


@pytest.mark.usefixtures("fixes")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_no_difference_with_the_fixes(dtype):
    report = compare_gpt2(dtype)
    assert report.ok, report
    assert report.checked > 300
    assert "not compared" not in str(report)
