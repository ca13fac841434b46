"""transformers' `generate` computes each token once, and compiles a static model twice."""

import copy
import threading

import pytest
import torch

import torch_bridge
from counters import compiles
from torch_bridge._dispatch.patching import hooked
from torch_bridge._dispatch.stacks import Height
from torch_bridge._runtime import nodes, targets, xla

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fixes")]
STATIC = {"cache_implementation": "static"}


def small(kind, width):
    """Each test has a width of its own, so that it finds no graph of another's."""
    import transformers

    torch.manual_seed(0)
    shared = {"vocab_size": 32, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    if kind == "t5":
        config = transformers.T5Config(
            d_model=width, d_kv=4, d_ff=8, num_layers=1, num_heads=2, **shared
        )
        config.decoder_start_token_id = 0
        return transformers.T5ForConditionalGeneration(config).eval()
    sizes = {"hidden_size": width, "num_hidden_layers": 1, "num_attention_heads": 2}
    extra = {"intermediate_size": 8} if kind == "llama" else {}
    config = transformers.AutoConfig.for_model(
        kind, **sizes, **shared, **extra, initializer_range=0.3
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def generate(model, tokens, **options):
    prompt = torch.tensor([[0, 5, 9], [7, 4, 3]]).to(model.device)
    options |= {"min_new_tokens": tokens, "max_new_tokens": tokens}
    return model.generate(prompt, attention_mask=(prompt > 0).long(), **options).tolist()


@pytest.fixture
def runs(device):
    """For each execution that has products: how many it has, and whether it was compiled."""
    found = []

    def note(stock, first, *args, **kwargs):
        tensors = nodes.tensors_with(nodes.unsynced(device).ids, device)
        tensors = tensors if isinstance(first, str) else first
        products = xla.stablehlo_text(xla.pending(list(tensors))).count("stablehlo.dot")
        del tensors
        before = compiles()
        result = stock(first, *args, **kwargs)
        if products > 1:
            found.append((products, compiles() > before))
        return result

    with (
        hooked(targets.COMPUTE_LIVE, note, Height.BENEATH_FIXES),
        hooked(targets.COMPUTE, note, Height.BENEATH_FIXES),
        hooked(targets.TO_HOST, note, Height.BENEATH_FIXES),
    ):
        yield found


@pytest.mark.parametrize(("kind", "options"), [("llama", {}), ("gpt2", {"num_beams": 2})])
def test_a_static_cache_compiles_for_the_prompt_and_for_one_token(device, runs, kind, options):
    model = small(kind, 8)
    want = generate(copy.deepcopy(model), 5, **STATIC, **options)
    assert generate(model.to(device), 5, **STATIC, **options) == want
    assert [is_new for _, is_new in runs] == [True, True, False, False, False]
    assert model._forward_hooks == model._forward_pre_hooks == {}


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_a_growing_cache_computes_each_token_once(device, runs, kind):
    model = small(kind, 12)
    want = generate(model, 4)
    assert generate(model.to(device), 4) == want
    assert len(runs) == 4
    assert len({products for products, _ in runs[1:]}) == 1


def test_samples_are_those_without_the_fix(device):
    def sample():
        torch.manual_seed(3)
        return generate(model, 3, do_sample=True, top_k=0, **STATIC)

    model = small("gpt2", 4).to(device)
    got = sample()
    with torch_bridge.enabled(skip=["generate", "without_sync"]):
        assert sample() == got


def test_a_streamer_is_fed_from_another_thread(device, runs):
    import transformers

    class Digits:
        def decode(self, tokens, **_):
            return "".join(f"{token} " for token in tokens)

    model, prompt = small("gpt2", 16), torch.tensor([[5, 9]])
    options = {"min_new_tokens": 3, "max_new_tokens": 3, **STATIC}
    want = copy.deepcopy(model).generate(prompt, **options)[0].tolist()
    options["streamer"] = transformers.TextIteratorStreamer(Digits(), timeout=120)
    worker = threading.Thread(None, model.to(device).generate, None, [prompt.to(device)], options)
    worker.start()
    text = "".join(options["streamer"])
    worker.join()
    assert list(map(int, text.split())) == want
    assert len({products for products, _ in runs}) == 1
