"""torch's private API for telling how a call is being differentiated."""

import torch
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

in_func_transform = torch._C._are_functorch_transforms_active


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is one of torch.compile's stand-ins, which have a device but no data."""
    return isinstance(tensor, FunctionalTensor)
