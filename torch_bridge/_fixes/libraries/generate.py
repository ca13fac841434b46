"""transformers' `generate`, whose loop has no `sync()`.

Around the model it keeps the tokens, their positions and their mask in tensors that grow. In one
graph with those, the model would be compiled for each length even if its cache is static.
"""

import contextlib
import functools
import threading
from typing import Any

import torch

from torch_bridge._dispatch.blame import passing_on
from torch_bridge._dispatch.fix import Fix, Kernel
from torch_bridge._dispatch.libraries import Library
from torch_bridge._fixes.modes.without_sync import can_end_step, end_at_next_read, end_step
from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import xla


def _example(x: torch.Tensor) -> tuple[torch.Tensor, bool]:
    """Two new tokens, and whether the logits that chose them need not be computed again."""
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model: Any = GPT2LMHeadModel(config).eval()
    prompt = torch.tensor([[1, 2]]).to(x.device)
    found = model.to(x.device).generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        min_new_tokens=2,
        max_new_tokens=2,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return found.sequences, not (is_on_xla(x) and xla.pending(list(found.logits)))


generate = Fix(
    "generate",
    "transformers' `generate` computes the prompt and all earlier tokens again for each token, "
    "and compiles the model for each even with a static cache",
    library=Library("transformers.generation.utils", ">=4.57,<6"),
    needs=("without_sync", "isin"),
    dtypes=(torch.float32,),
    example=_example,
)


@generate.wrap("transformers.generation.utils.GenerationMixin.generate")
def _generate(stock: Kernel, self: Any, *args: Any, **kwargs: Any) -> Any:
    weight = next(filter(is_on_xla, self.parameters()), None)
    if weight is None or torch.compiler.is_compiling():
        return stock(self, *args, **kwargs)
    call = weight.device, threading.get_ident()
    with contextlib.ExitStack() as undo:
        undo.callback(end_at_next_read, wanted=False)
        before, after = (functools.partial(hook, *call) for hook in (_before_model, _after_model))
        undo.enter_context(self.register_forward_pre_hook(before, with_kwargs=True))
        undo.enter_context(self.register_forward_hook(after, with_kwargs=True))
        return stock(self, *args, **kwargs)


def _before_model(device: torch.device, thread: int, *call: Any) -> None:
    """Another thread's call may find the hook half removed, and then passes no keywords."""
    if _is_in_call(thread) and _has_static_cache(call[2]) and can_end_step():
        passing_on(end_step)(device)


def _after_model(device: torch.device, thread: int, *call: Any) -> None:
    _before_model(device, thread, *call)
    if _is_in_call(thread):
        end_at_next_read(wanted=True)  # it asks whether to stop, once the token is chosen


def _is_in_call(thread: int) -> bool:
    return not torch.compiler.is_compiling() and threading.get_ident() == thread


def _has_static_cache(inputs: dict[str, Any]) -> bool:
    """A cache that grows needs a new program for each token, which had best be the only one."""
    return any(getattr(value, "is_compileable", False) for value in inputs.values())
