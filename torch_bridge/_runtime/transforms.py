"""torch's private API for telling how a call is being differentiated or compiled."""

from typing import Any

import torch
from torch._dynamo import symbolic_convert
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

in_func_transform = torch._C._are_functorch_transforms_active


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is one of torch.compile's stand-ins, which have a device but no data."""
    return isinstance(tensor, FunctionalTensor)


def real_inputs(aot_config: Any, stand_ins: list[Any]) -> list[Any]:
    """The arguments that torch.compile is tracing `stand_ins` for, as far as it knows them."""
    translator = getattr(symbolic_convert.tls, "current_tx", None)
    sources = aot_config.aot_autograd_arg_pos_to_source
    if translator is None or len(sources or ()) != len(stand_ins):
        return stand_ins
    real = {argument.source: argument.example for argument in translator.output.graphargs}
    return [real.get(*pair) for pair in zip(sources, stand_ins, strict=True)]
