"""The outputs, buffers and gradients of `torch.nn`'s modules, training and evaluating."""

import copy
import random
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from ..cells import Column, Trial
from ..opinfo import ModuleInfo, module_db
from ..placement import Place, device_of, is_float_tensor, placed
from .derivatives import differentiate
from .operators import Call, some

RANDOM = re.compile("Lazy|Fractional|RReLU")
# The dtype, whether the module is training, and the number of samples.
SETTINGS = [(torch.float32, True, 2), (torch.float32, False, 2), (torch.bfloat16, True, 1)]


def trials(info: ModuleInfo, rng: random.Random) -> Iterator[Trial]:
    for dtype, training, count in SETTINGS:
        cases = info.module_inputs_func(
            info, device="cpu", dtype=dtype, requires_grad=False, training=training
        )
        for case in some([case for case in cases if case.forward_input], count, rng):
            made, given = case.constructor_input, case.forward_input
            module = info.module_cls(*made.args, **made.kwargs).to(dtype).train(training)
            if any(getattr(m, "p", 0) and "Dropout" in type(m).__name__ for m in module.modules()):
                module.eval()
            label = f"{dtype}, {'training' if training else 'evaluating'} {case.desc}"
            run = partial(_forward_and_backward, module, Call(given.args, given.kwargs))
            yield Trial(label, dtype, run, sums=True)


def _forward_and_backward(module: torch.nn.Module, call: Call, place: Place) -> Any:
    module = copy.deepcopy(module).to(device_of(place))
    args, kwargs = placed(call, place)
    inputs = list(module.parameters())
    if args and is_float_tensor(args[0]):
        inputs.append(args[0].requires_grad_())
    outputs = module(*args, **kwargs)
    gradients = differentiate(outputs, inputs, place) if inputs else []
    if device_of(place).type == "xla":
        import torch_xla

        torch_xla.sync()  # one graph, not one for each gradient
    return outputs, list(module.buffers()), gradients


COLUMN = Column({info.name: info for info in module_db if not RANDOM.search(info.name)}, trials)
