"""The time for each token of distilgpt2's `generate`, on stock torch_xla and with the fixes on.

python benchmarks/generate.py [--many N] [--few N] [--stock-static]
"""

import argparse
import itertools
import statistics
import time
from typing import Any, NamedTuple

import torch
import torch_xla
import transformers
from timing import FIXED, STOCK, print_header, print_row
from torch_xla.debug import metrics

NAME = "distilbert/distilgpt2"
PROMPT = "The capital of France is Paris, and the capital of Germany is"


class Token(NamedTuple):
    seconds: float
    compiles: int


class Clock(transformers.StoppingCriteria):
    """Notes the time once for each token, just before the token is read."""

    def __init__(self) -> None:
        self.marks: list[Token] = []

    def mark(self) -> None:
        compiles = metrics.counter_value("UncachedCompile") or 0
        self.marks.append(Token(time.perf_counter(), compiles))

    def __call__(self, input_ids: torch.Tensor, *_: Any, **__: Any) -> Any:
        self.mark()
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)


def timed(model: Any, prompt: torch.Tensor, count: int, **options: Any) -> tuple[list[Token], Any]:
    """What each token took, and the tokens."""
    torch_xla.sync(wait=True)
    clock = Clock()
    # The last mark comes before its token is computed, so one more is asked for.
    options |= {"min_new_tokens": count + 1, "max_new_tokens": count + 1, "do_sample": False}
    options |= {"attention_mask": torch.ones_like(prompt), "stopping_criteria": [clock]}
    found = model.generate(prompt, pad_token_id=model.config.eos_token_id, **options).tolist()
    pairs = itertools.pairwise(clock.marks)
    return [Token(b.seconds - a.seconds, b.compiles - a.compiles) for a, b in pairs], found[0]


def summary(tokens: list[Token]) -> list[str]:
    """The medians of the first and the last third. The first token has the prompt to compile."""
    later = tokens[1:]
    thirds = later[: len(later) // 3], later[-(len(later) // 3) :]
    times = [f"{1000 * statistics.median(t.seconds for t in third):.0f}" for third in thirds]
    return [*times, f"{statistics.median(t.compiles for t in later):g}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--many", type=int, default=40, help="tokens where the model compiles once")
    parser.add_argument("--few", type=int, default=4, help="tokens where it compiles for each")
    parser.add_argument("--stock-static", action="store_true", help="a row that takes minutes")
    options = parser.parse_args()
    few, many = options.few, options.many
    if not 4 <= few <= many:
        parser.error("--few must be at least 4, and at most --many")

    model: Any = transformers.AutoModelForCausalLM.from_pretrained(NAME).eval()
    prompt = transformers.AutoTokenizer.from_pretrained(NAME)(PROMPT, return_tensors="pt").input_ids
    _, want = timed(model, prompt, many)
    with FIXED():
        model, on_device = model.to(torch_xla.device()), prompt.to(torch_xla.device())

    static = {"cache_implementation": "static"}
    rows = [
        ("growing cache, stock", STOCK, few, {}),
        ("growing cache, ours", FIXED, few, {}),
        *[("static cache, stock", STOCK, few, static)] * options.stock_static,
        ("static cache, ours", FIXED, many, static),
        ("static cache, ours, second call", FIXED, many, static),
    ]
    print_header("", "tokens", "early (ms)", "late (ms)", "compiles a token", "the CPU's tokens")
    for label, setting, count, cache in rows:
        with setting():
            tokens, found = timed(model, on_device, count, **cache)
        print_row([label, count, *summary(tokens), "yes" if found == want[: len(found)] else "no"])


if __name__ == "__main__":
    main()
